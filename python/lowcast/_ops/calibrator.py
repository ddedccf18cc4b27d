"""Choosing a scale and an offset from more data than memory holds."""

import os
from pathlib import Path

from lowcast import _arrays, _core
from lowcast._arrays import Array, TensorLike, cuda
from lowcast._files.atomic_write import atomic_write

# No saved calibrator is this long, so a model's weights are refused without being read.
_MAX_FILE_BYTES = 4 << 20


class Calibrator:
    """Counts batches of values exactly, in at most 4 MiB, and chooses their quantization.

    The result does not depend on the order of the values, on how they were split into batches or
    among calibrators, or on the number of threads. Threads may share a calibrator, and it can be
    copied and pickled.

    Args:
        method: ``"ifmr"`` searches as ``lowcast.ifmr`` does, ``"minmax"`` takes the whole range,
            and ``"percentile"`` clips it.
        bits: The width of the signed integers, from 2 to 16.
        with_offset: If false, the range is symmetric and the offset is 0.
        percentile: The share of the data, in (0.5, 1], that each end of the range leaves inside. By
            default 0.99999, and for the range that IFMR starts from 0.999999.
    """

    __module__ = "lowcast"  # Pickles name the class by it.

    def __init__(
        self,
        method: str = "ifmr",
        *,
        bits: int = 8,
        with_offset: bool = True,
        percentile: float | None = None,
    ) -> None:
        self._core = _core.Calibrator((method, bits, with_offset, percentile))

    def update(self, x: TensorLike, *, stream: object = None) -> "Calibrator":
        """Counts a batch of any shape, and returns this calibrator.

        A batch with a NaN or an Inf raises ``ValueError``, and none of it is counted. One on a GPU
        is copied to the CPU, on ``stream``, and this waits for it.
        """
        gpu = cuda.call_for("Calibrator.update", x, stream)
        batch = _arrays.values("Calibrator.update", "x", x, gpu)
        if gpu is not None and isinstance(batch, cuda.DeviceArray):
            batch = gpu.to_host("x", batch)
        self._core.update(batch)
        return self

    def merge(self, other: "Calibrator") -> "Calibrator":
        """Adds the counts of a calibrator with the same options to this one, and returns this."""
        if not isinstance(other, Calibrator):
            raise TypeError(
                f"Calibrator.merge: other must be a Calibrator, not {type(other).__name__}"
            )
        self._core.merge(other._core)
        return self

    def result(
        self,
        method: str | None = None,
        *,
        bits: int | None = None,
        with_offset: bool | None = None,
        percentile: float | None = None,
    ) -> tuple[Array, Array]:
        """Returns ``(scale, offset)`` for the data so far, as float32 arrays of shape ``[1]``.

        The counts serve every method, so each option can be replaced here. Another method comes
        with its own default percentile.
        """
        if method is None or method == self.method:
            method, percentile = self.method, self.percentile if percentile is None else percentile
        bits = self.bits if bits is None else bits
        with_offset = self.with_offset if with_offset is None else with_offset
        return self._core.result((method, bits, with_offset, percentile))

    def bins(self) -> tuple[Array, Array]:
        """Returns the ascending float32 values that the data counts as, and their int64 counts."""
        return self._core.bins()

    @property
    def method(self) -> str:
        return self._core.options()[0]

    @property
    def bits(self) -> int:
        return self._core.options()[1]

    @property
    def with_offset(self) -> bool:
        return self._core.options()[2]

    @property
    def percentile(self) -> float:
        return self._core.options()[3]

    @property
    def count(self) -> int:
        """The number of values so far."""
        return self._core.count()

    @property
    def min(self) -> float | None:
        """The least value, exactly; None before the first."""
        return self._core.min() if self.count else None

    @property
    def max(self) -> float | None:
        """The greatest value, exactly; None before the first."""
        return self._core.max() if self.count else None

    @property
    def nbytes(self) -> int:
        """The memory that the counts take."""
        return self._core.size_in_bytes()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the options and the counts. ``path`` changes only if all goes well."""
        with atomic_write(path) as file:
            file.write(self._core.save())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibrator":
        """Reads what ``save`` wrote, here or in C++. The calibrator can go on counting."""
        with Path(path).open("rb") as file:
            state = file.read(_MAX_FILE_BYTES)
        calibrator = cls.__new__(cls)
        try:
            calibrator.__setstate__(state)
        except ValueError as error:
            cause = str(error).removeprefix("Calibrator.load: ")
            raise ValueError(f"{os.fspath(path)}: {cause}") from None
        return calibrator

    def __getstate__(self) -> bytes:
        return self._core.save()

    def __setstate__(self, state: bytes) -> None:
        self._core = _core.Calibrator.load(state)

    def __repr__(self) -> str:
        return (
            f"Calibrator({self.method!r}, bits={self.bits}, with_offset={self.with_offset}, "
            f"percentile={self.percentile}, count={self.count})"
        )
