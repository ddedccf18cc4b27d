"""Finds the files that a model needs beside its weights: by name, and from its configs and code."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from lowcast._files import bounded_json
from lowcast._files.model_folder import CONFIG_FILE, ModelFolder, is_hidden


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# Configs that may name further files, or code.
_REFERRING = _any_of(
    r"(config|modules|speaker_embeddings_path)\.json",
    r"(tokenizer|processor|(video_)?preprocessor|audio_tokenizer|generation|judge)_config\.json",
)
_TOKENIZER_OR_PROCESSOR = _any_of(
    r"(tokenizer|tekken|vocab|(video_)?preprocessor_config)\.json",
    r"vocab\.txt",
    r"[^/]+\.(model|spm|tiktoken|tokenizer)",
    r"tokenizer\.model\.v\w+",
)
_DRAFT_HEAD = r"([^/]*[-_.])?(mtp|draft|eagle\d?|medusa|nextn)([-_.][^/]*)?"
# The terms of use, and the credits. A licence key is none of them.
_TERMS = (
    r"(?i:(?!.*(secret|credential|password|(?<![a-z])(keys?|tokens?)(?![a-z])))"
    r"([^/]*[-_ ])?(licen[cs]es?|notices?|copying|copyright|use_policy|authors|citation)"
    r"(([-_ ][^/]*)?\.(md|txt|rst|pdf|cff|bib)|([-_ ][^/.]*)?))"
)
_KNOWN = _any_of(
    _REFERRING.pattern,
    _TOKENIZER_OR_PROCESSOR.pattern,
    # The rest of a tokenizer.
    r"(special_tokens_map|added_tokens|normalizer|emoji|byte_maps|word_(shape|pronunciation))\.json",
    r"(vocab-(src|tgt)|(entity|target)_vocab)\.json|(merges|dict)\.txt|bpe\.codes",
    r"chat_template\.json|(additional_chat_templates/)?[^/]+\.jinja",
    # sentence-transformers' settings, and those of decision models.
    r"(config_sentence_transformers|sentence_\w+_config|router_config)\.json",
    r"(decision|decision_config)\.json",
    # Weights that a loader looks for beside the model's.
    r"(spk_dict|colbert_linear|sparse_linear)\.pt|mm_projector\.bin",
    r"(head|readout|value_head|attention_mask)\.safetensors",
    rf"{_DRAFT_HEAD}\.safetensors|medusa_lm_head\.pt",
    # Code, as transformers names it.
    r"(modeling|configuration|tokenization|(image_|video_)?processing|feature_extraction)_\w+\.py",
    r"custom_generate/(generate\.py|requirements\.txt)",
    _TERMS,
)
# Folders that hold a part of the model, with a config and weights of its own.
_PART = _any_of(
    r"\d+_[A-Z]\w*", r"\w*(tokenizer|processor)", r"(mtp|draft|eagle\d?|medusa|nextn)([-_.][^/]*)?"
)
_WEIGHTS = _any_of(r"(pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")
# Known names that a user's own file can have too, and the usual ones among them.
_LOOSELY_KNOWN = re.compile(
    rf".*\.(model|spm|tiktoken|tokenizer|jinja|py)|{_DRAFT_HEAD}\.safetensors|{_TERMS}"
)
_USUAL = _any_of(
    r"(tokenizer|spiece|spm|sentencepiece(\.bpe)?)\.model|(source|target)\.spm|mtp\.safetensors",
    r"chat_template\.jinja|additional_chat_templates/.*",
    r"(?i:(licen[cs]e|notice|use_policy)(\.(md|txt))?)",
)
_TRAINING_STATE = re.compile(
    r"(^|/)((global_step|epoch|step)[-_]?\d+|\d+[-_]?(steps?|epochs?)|checkpoints?([-_][^/]*|\d*))/"
    r"|(^|/)(runs|wandb|logs?)/"
    r"|(^|/)(optimizer|scheduler|rng_state|trainer_state|training_args)[^/]*$"
)
_RUN_RECORD = re.compile(r"[^/]+/(scheduler|rng_state|trainer_state)[^/]*")
# No config and no code makes these needed.
_NEVER_NEEDED = re.compile(
    rf"{_TRAINING_STATE.pattern}|\.(env|log|key|pem|jsonl|csv|parquet)$|(?i:secret|credential)"
)
_TRAINING_KEY = re.compile(
    r"(^|_)(train(ing)?|eval|valid(ation)?|test|data(set)?s?|resume|deepspeed)(_|$)"
)
_CLASS_NAME = re.compile(r"(?:[\w./-]+--)?([\w./-]+)\.\w+")
_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+(?P<package>[\w.]{1,200})[ \t]+)?import[ \t]*(?P<names>\([^()]*\)|.*)",
    re.M,
)
_QUOTED_FILE = re.compile(r"""["']([\w./-]{1,200}\.\w{1,12})["']""")
_MAX_CODE_BYTES = 10_000_000
_MAX_NAME_LENGTH = 255


def needed_files(folder: ModelFolder, *, only_certain: bool = False) -> set[str]:
    """They include the config, but not the model's own weights, its card or its adapters.

    With `only_certain`, a name does not count if a user's own file could well have it.
    """
    search, snapshots = _Search(folder), snapshot_folders(folder)
    for file in folder.files:
        top, _, rest = file.partition("/")
        if only_certain and _LOOSELY_KNOWN.fullmatch(file) and not _USUAL.fullmatch(file):
            continue
        is_part = _PART.fullmatch(top) and top not in snapshots
        if is_known(file) or (is_part and _belongs_to_part(rest)):
            search.add(file)
    if "judge_config.json" in folder.files:
        search.add("calibration.json")
    return search.finish()


def snapshot_folders(folder: ModelFolder) -> set[str]:
    """The folders that a training run saved, whatever their names."""
    return {file.partition("/")[0] for file in folder.files if _RUN_RECORD.fullmatch(file)}


def is_known(file: str) -> bool:
    """Whether the name alone makes a file at the top of a model's folder needed."""
    return bool(_KNOWN.fullmatch(file))


def is_tokenizer_or_processor(file: str) -> bool:
    return bool(_TOKENIZER_OR_PROCESSOR.fullmatch(file))


def is_training_state(file: str) -> bool:
    return bool(_TRAINING_STATE.search(file))


def _belongs_to_part(file: str) -> bool:
    name = posixpath.basename(file)
    return (is_known(name) or bool(_WEIGHTS.fullmatch(name))) and not is_training_state(file)


class _Search:
    """Follows each needed file to those that it names."""

    def __init__(self, folder: ModelFolder) -> None:
        self._folder = folder
        self._found: set[str] = set()
        self._pending: list[str] = []

    def add(self, file: str) -> None:
        if file in self._folder.files and file not in self._found and not is_hidden(file):
            self._found.add(file)
            self._pending.append(file)

    def finish(self) -> set[str]:
        while self._pending:
            file = self._pending.pop()
            home, name = posixpath.split(file)
            if self._folder.unavailable([file]):
                continue
            if name.endswith(".py"):
                self._follow_code(home, self._read(file, _MAX_CODE_BYTES).decode(errors="replace"))
            elif _REFERRING.fullmatch(name):
                try:
                    document = bounded_json.parse(self._read(file, bounded_json.MAX_BYTES))
                except ValueError:
                    continue  # It names nothing to a loader either.
                self._follow_config(home, name, document)
        return self._found

    def _read(self, file: str, limit: int) -> bytes:
        path = self._folder.fetch(file)
        if not path.is_file():
            return b""
        if path.stat().st_size > limit:
            raise ValueError(f"{path}: over the limit of {limit // 10**6} MB for such a file")
        return path.read_bytes()

    def _follow_config(self, home: str, name: str, document: Any) -> None:
        for key, text in _strings(document):
            if name == "modules.json" and key == "path":
                self._add_part(_join(home, text))
            elif key in ("auto_map", "custom_pipelines") or name == "modules.json":
                if code := _CLASS_NAME.fullmatch(text):
                    self._add_module(home, code[1])
            elif not _TRAINING_KEY.search(key):
                self._add_named(home, text)

    def _follow_code(self, home: str, code: str) -> None:
        for statement in _IMPORT.finditer(code):
            package = statement["package"] or ""
            names = re.findall(r"[\w.]{1,200}", re.sub("#.*", "", statement["names"]))
            dots = len(package) - len(package.lstrip("."))
            start = _join(home, "../" * (dots - 1)) if dots else ""
            for module in (package, *(f"{package}.{name}" for name in names)):
                self._add_module(start, module.lstrip("."))
        for name in _QUOTED_FILE.findall(code):
            self._add_named(home, name)

    def _add_module(self, home: str, module: str) -> None:
        for part in filter(None, module.split(".")):
            home = _join(home, part)
            for file in (f"{home}.py", f"{home}/__init__.py"):
                if not _NEVER_NEEDED.search(file):
                    self.add(file)

    def _add_named(self, home: str, name: str) -> None:
        for file in (_join(home, name), _join("", name)):
            if file in self._folder.files and not (
                _NEVER_NEEDED.search(file) or _WEIGHTS.fullmatch(file) or file == CONFIG_FILE
            ):
                self.add(file)

    def _add_part(self, part: str) -> None:
        for file in self._folder.files if part else ():
            if file.startswith(f"{part}/") and _belongs_to_part(file[len(part) + 1 :]):
                self.add(file)


def _join(home: str, name: str) -> str:
    path = posixpath.normpath(posixpath.join(home, name))
    return "" if path == "." else path


def _strings(document: Any) -> Iterator[tuple[str, str]]:
    """Each short string with its key, or with the key of the table of classes that holds it."""
    pending = [("", document)]
    while pending:
        key, value = pending.pop()
        if isinstance(value, str) and len(value) <= _MAX_NAME_LENGTH:
            yield key, value
        elif isinstance(value, list):
            pending += [(key, item) for item in value]
        elif isinstance(value, dict):
            inherited = key in ("auto_map", "custom_pipelines") or _TRAINING_KEY.search(key)
            pending += [(key if inherited else inner, item) for inner, item in value.items()]
