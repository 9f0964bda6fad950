"""Opens the files of sentence-transformers. A key in them that ATOM does not know is refused."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.json_files import read_json, read_json_list
from atom_core.checkpoint.names import CONFIG, MODULES
from atom_core.errors import CheckpointError, cannot_load

ON_EMBEDDINGS = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
"""The settings of a module that changes the pooled embedding, and nothing else."""

_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU", "Softplus", "LogSigmoid", "Softmax")
_MODEL_SETTINGS = "config_sentence_transformers.json"
_MODEL_KEYS = (
    "model_type",
    "prompts",
    "default_prompt_name",
    "similarity_fn_name",
    "truncate_dim",
    "activation_fn",
    # These say how to load and run the model in that library, and not what it computes.
    "__version__",
    "requirements",
    "keep_in_fp32_modules",
)
_MODULE_KEYS = ("idx", "name", "path", "type", "kwargs")
_LIBRARY = "sentence_transformers"
_REMEDY = "Run it with sentence-transformers."


def read_optional(folder: Path, name: str | Path) -> Config:
    """A JSON file of the folder. It is empty if the file is absent."""
    path = folder / name
    return Config(read_json(path) if path.exists() else {}, file=str(name))


def read_model_settings(folder: Path) -> Config:
    """The settings of the whole model, such as its prompts."""
    config = read_optional(folder, _MODEL_SETTINGS)
    require_values(config, {"model_type": ["SentenceTransformer", "CrossEncoder"]})
    refuse_other_keys(config, _MODEL_KEYS)
    return config


def read_modules(folder: Path) -> list[Config]:
    """The entries of modules.json, in the order in which they run."""
    entries = read_json_list(folder / MODULES) if (folder / MODULES).exists() else []
    if not all(isinstance(entry, dict) for entry in entries):
        raise cannot_load(f"{MODULES} must list objects")
    return [Config(entry, file=MODULES) for entry in entries]


def kind_of(module: Config) -> str:
    """The name of its class, which releases keep in different packages. Remote code keeps its whole name."""
    name = module.text("type")
    return name.rpartition(".")[2] if name.startswith(f"{_LIBRARY}.") else name


def read_module_settings(folder: Path, module: Config, *, required: bool) -> Config:
    """The config.json in the folder of a module that follows the transformer."""
    refuse_other_keys(module, _MODULE_KEYS)
    file = Path(module.text("path", None if required else ""), CONFIG)
    if file.is_absolute() or ".." in file.parts or "\0" in str(file):
        raise module.invalid("path", "must lie inside the checkpoint")
    if required:
        return Config(read_json(folder / file), file=str(file))
    return read_optional(folder, file) if file.parent.name else Config({})


def read_transformer_settings(folder: Path) -> Config:
    """sentence_bert_config.json, which early releases named after the architecture."""
    names = sorted(file.name for file in folder.glob("sentence_*_config.json"))
    usual = "sentence_bert_config.json"
    return read_optional(folder, usual if usual in names or not names else names[0])


def read_activation_name(config: Config, key: str) -> str | None:
    """The class in torch.nn that the key names, if it is there."""
    if not config.has(key):
        return None
    package, _, name = config.text(key).rpartition(".")
    if not package.startswith("torch.nn") or name not in _ACTIVATIONS:
        raise lacks(f"{config.text(key):.200} as {config.where(key)}")
    return name


def require_values(config: Config, supported: Mapping[str, Sequence[Any]]) -> None:
    """Refuses each of these keys that is given any value but its listed ones."""
    for key, choices in supported.items():
        if config.has(key) and config.values[key] not in choices:
            raise lacks(f"{config.values[key]!r:.200} as {config.where(key)}")


def refuse_other_keys(config: Config, known: Collection[str]) -> None:
    """Any other key that is set might change the result."""
    for key in config.values:
        if config.has(key) and key not in known:
            raise cannot_load(
                f"ATOM has no counterpart of the setting {config.where(key):.200}",
                f"{_REMEDY} If the setting does not change the result, remove it.",
            )


def lacks(what: str) -> CheckpointError:
    """The refusal of something that these files ask for."""
    return cannot_load(f"its sentence-transformers files ask for {what}", _REMEDY)
