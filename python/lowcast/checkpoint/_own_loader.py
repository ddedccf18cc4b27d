"""Whether `lowcast.torch.from_pretrained` takes an output. It reads every scheme and format."""

from lowcast._models import own_trials
from lowcast._models.trials import Outcome
from lowcast.checkpoint._options import OWN_LOADER
from lowcast.checkpoint._report import Loader
from lowcast.checkpoint._source import Source

_USAGE = "import lowcast.torch\n\nmodel = lowcast.torch.from_pretrained(MODEL)"


def own_verdict(source: Source) -> Loader:
    outer, *inner = source.model_types
    outcome = own_trials.outcome_of(outer)
    if outcome == Outcome.UNTRIED:
        note = f"no trial ran for the model type {outer!r}"
        return Loader(OWN_LOADER, None, False, note, _USAGE)
    if max(map(own_trials.outcome_of, [outer, *inner])) > Outcome.UNTRIED:
        return Loader(OWN_LOADER, False, True, "it fails on a small model of this family")
    return Loader(OWN_LOADER, True, True, "on a CPU, with the weights packed", _USAGE)
