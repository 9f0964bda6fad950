"""The half of a language model that a family defines: reading its config, building its modules, naming its tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats.quantization_config import read_weight_format
from atom_core.checkpoint.plan import Loadable, replace_parts
from atom_core.checkpoint.sentence_transformers.pooling import Mode, Pooling, check_task, read_activation, read_pooling
from atom_core.checkpoint.sentence_transformers.text_settings import read_text_settings
from atom_core.checkpoint.token_labels import LABEL_IDS
from atom_core.errors import (
    NO_HEAD_REMEDY,
    NO_VISION_ENCODER,
    CheckpointError,
    NoVisionEncoderError,
    UnsupportedError,
    cannot_load,
)
from atom_core.kernels.features import Feature
from atom_core.layers.audio import AudioDecoder, AudioEncoder
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder, Multipliers
from atom_core.layers.draft import DraftHead
from atom_core.layers.embedding import Embedding, LMHead
from atom_core.layers.encoder import Encoder
from atom_core.layers.pooling import AnswerClassifier, Classifier, LinearClassifier
from atom_core.layers.vision.encoder import VisionEncoder
from atom_core.models.base import skipped
from atom_core.runtime.audio import TranscriptRules

# A decoder saved alone, as AutoModel does it.
_BASE_MODEL_RENAMES = {f"^{part}.": f"model.{part}." for part in ("embed_tokens", "layers", "norm")}
_SCORE_RENAMES = {"^score.": "classifier.out_proj."}
AUTO_CLASSES = {
    "embed": "AutoModel",
    "classify": "AutoModelForSequenceClassification",
    "token_classify": "AutoModelForTokenClassification",
}
"""transformers' automatic class for each task but generating."""
LANGUAGE_MODEL_RENAMES = {
    "^language_model.model.": "model.",
    "^language_model.": "",
    ".language_model.": ".",
}
"""For a language model that is stored as one part of a larger model."""
LLAVA_RENAMES = {
    **LANGUAGE_MODEL_RENAMES,
    **{
        f"^{stem}{part}.": f"vision_encoder.{part}."
        for stem in ("", "model.")
        for part in ("vision_tower", "multi_modal_projector")
    },
}
"""For a language model that is stored beside its vision encoder as in LLaVA, under either spelling."""
# Keys that change the arithmetic in transformers or in a host's own model, and the values at which they do not.
_NOT_IMPLEMENTED: Mapping[str, Sequence[Any]] = {
    "logit_scale": [1.0],
    "llama_4_scaling": [{}],
    "rope_is_neox_style": [True],
    "per_layer_config": [{}],
    "rswa_window": [0],
    "mla_nope": [False],
    "layer_scale": [False],
    "ada_rms_norm_t_cond": [False],
}


class Family(Loadable):
    """Builds this rank's modules through the methods that a family overrides.

    Beside `model` they are, by the task, an `lm_head` or a `classifier` or neither, and perhaps a
    `vision_encoder`, an `audio_encoder` and `mtp`.
    """

    defaults: ClassVar[Mapping[str, Any]] = {}
    """The family's values for keys that its config.json may leave out."""
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {}
    """Keys that the family does not read, and the only values that agree with what it computes."""
    not_implemented: ClassVar[Mapping[str, Sequence[Any]]] = _NOT_IMPLEMENTED
    on_transformers: ClassVar[bool] = False
    """Whether transformers' code runs the model, on ATOM's kernels."""
    position_axes: ClassVar[tuple[int, ...]] = ()
    """The shape of one token's position."""
    lacks_vision_encoder: ClassVar[bool] = False
    """Whether the architecture takes images, and ATOM has only its language model."""
    vision_renames: ClassVar[Mapping[str, str]] = {}
    """More `renames`, for the names that those have put under "vision_encoder."."""
    token_under_images: int | None = None
    """The id that a step must have where an image is, if the model reads ids beside `Step.embeddings`."""
    images_see_ahead = False
    """Whether an image's tokens all see one another. Hosts must then give `PagedBatch.image_spans`."""
    head_renames: ClassVar[Mapping[str, str]] = {}
    """More `renames`, for the draft head. It is called mtp.{}, where {} is the number of the model's own layers."""
    default_pooling: ClassVar[Mode] = "last"
    """What a classifier reads, and what embeds where the checkpoint does not say."""

    def __init__(self, whole: Config, context: Context) -> None:
        """`whole` is all of config.json, of which the language model's config may be a section."""
        super().__init__()
        config = self.with_defaults(whole.language_model)
        whole.require(self.not_implemented)
        config.require({**self.not_implemented, **self.fixed})
        if context.task == "generate":
            for section in (whole, config):
                section.require({"is_causal": [True]})
        else:
            self._require_known_direction(whole, context)
        self._config = config
        self.context = context
        self.kernels = context.kernels
        self.weight_format = read_weight_format(whole)
        self.num_layers = config.integer("num_hidden_layers")
        self.hidden_size = config.integer("hidden_size")
        self.vocab_size = config.integer("vocab_size")
        context.num_new_tokens = self.vocab_size - config.integer("stored_vocab_size", self.vocab_size)
        if context.num_new_tokens < 0:
            raise config.invalid("stored_vocab_size", "must not exceed vocab_size")
        if context.num_new_tokens:
            context.require(Feature.LORA, "new tokens")
        self._multipliers = self.multipliers(config)
        self._logit_cap = self.logit_cap(config)
        self.is_tied = whole.flag("tie_word_embeddings", config.flag("tie_word_embeddings", False))

        self.model = self.build_decoder(config, context)
        if context.task == "generate":
            self._build_lm_head()
        has_classifier = self._classifies and context.groups.is_last_stage
        self.classifier = self.build_classifier(config, context) if has_classifier else None
        self.vision_encoder = self.build_vision_encoder(whole, context) if self._wants_vision_encoder else None
        self._check_vision_encoder()
        self.audio_encoder = self.build_audio_encoder(config, context)
        self._check_audio_encoder()
        self.mtp = self._build_mtp(config)
        self.skipped = self._skipped(config)
        head_renames = self.head_renames.items() if self.mtp else ()
        self._head_renames = {old.format(self.num_layers): new.format(self.num_layers) for old, new in head_renames}

    @property
    def num_parameters(self) -> int:
        """Of the whole model, until its weights are bound."""
        return sum(parameter.numel() for parameter in self.parameters())

    def pooling_in(self, folder: Path) -> Pooling:
        """How this model pools, by its architecture and by the sentence-transformers files in its folder."""
        stored = read_pooling(folder)
        check_task(folder, self._classifies)
        pooling = stored or Pooling(self.default_pooling, max_length=read_text_settings(folder).max_length)
        if not self._classifies:
            return pooling
        # Only the last stage has the classifier, and the front process may plan another.
        classifier = self.build_classifier(self._config, self.context)
        return replace(
            pooling,
            mode=classifier.mode or pooling.mode,
            num_labels=classifier.num_labels,
            per_token=self.context.task == "token_classify",
            activation=read_activation(folder),
            padding_id=classifier.padding_id if self._config.flag("is_causal", True) else None,
        )

    def with_defaults(self, config: Config) -> Config:
        return config.with_defaults(self.defaults)

    def build_decoder(self, config: Config, context: Context) -> Decoder | Encoder | AudioDecoder:
        raise NotImplementedError

    def build_classifier(self, config: Config, context: Context) -> Classifier:
        if config.has(LABEL_IDS):
            return AnswerClassifier(config, context, tied=self.is_tied, cap=self._logit_cap)
        if context.task == "token_classify":
            return LinearClassifier(config, context, bias=config.flag("token_classification_bias", True))
        classifier = LinearClassifier(config, context, bias=False)
        if config.has("pad_token_id"):
            classifier.padding_id = config.integer("pad_token_id", minimum=-1)
        return classifier

    def build_vision_encoder(self, whole: Config, context: Context) -> VisionEncoder | None:
        return None

    def build_audio_encoder(self, config: Config, context: Context) -> AudioEncoder | None:
        return None

    def transcript_rules_in(self, folder: Path) -> TranscriptRules | None:
        """Those of a model that takes audio, from the files in its folder."""
        return None

    def build_draft_head(self, config: Config, context: Context) -> DraftHead:
        raise NotImplementedError

    def multipliers(self, config: Config) -> Multipliers:
        return Multipliers()

    def logit_cap(self, config: Config) -> float:
        """Logits become cap * tanh(logits / cap), unless this is 0."""
        return 0.0

    def draft_layers(self, config: Config) -> int:
        """How many multi-token-prediction layers the checkpoint may hold after the model's own."""
        return 0

    def unused_tensors(self, config: Config) -> list[str]:
        """More patterns for `skipped`."""
        return []

    def own_name(self, stored_name: str) -> str:
        name = replace_parts(super().own_name(stored_name), _BASE_MODEL_RENAMES | _SCORE_RENAMES)
        return replace_parts(name, self.vision_renames if name.startswith("vision_encoder.") else self._head_renames)

    def droppable_parts(self) -> Mapping[str, CheckpointError]:
        parts: dict[str, CheckpointError] = {}
        if self.context.task == "generate" and self.context.groups.is_last_stage and not self.is_tied:
            parts["lm_head"] = cannot_load(
                "it has no output layer, as when a base, embedding or classification model is saved. "
                "Missing tensors: lm_head.weight",
                "Use a checkpoint that was saved from AutoModelForCausalLM. "
                "For embeddings, give vLLM --runner pooling, or SGLang --is-embedding.",
            )
        if self._wants_vision_encoder:
            parts["vision_encoder"] = NoVisionEncoderError(NO_VISION_ENCODER)
        if self.mtp:
            parts["mtp"] = cannot_load("it stores no MTP head, which transformers drops when it saves", NO_HEAD_REMEDY)
        return parts

    @property
    def _classifies(self) -> bool:
        return self.context.task in ("classify", "token_classify")

    @property
    def _wants_vision_encoder(self) -> bool:
        return self.context.images and self.context.groups.is_first_stage

    def _require_known_direction(self, whole: Config, context: Context) -> None:
        """Embedders such as gte-Qwen2 and GritLM drop the causal mask in their remote code, which ATOM never reads."""
        auto_class = AUTO_CLASSES[context.task]
        remote_classes = whole.section("auto_map")
        is_known = "is_causal" in self.fixed or whole.language_model.has("is_causal")
        if remote_classes.has(auto_class) and not is_known:
            raise cannot_load(
                f"its remote code ({remote_classes.values[auto_class]!s:.200}) may attend in both directions, "
                "and config.json does not say so with is_causal",
                "Look it up in the model's card, and give vLLM's --hf-overrides or SGLang's --json-model-override-args "
                """'{"is_causal": false}' if it does, or '{"is_causal": true}' if not. """
                "Adding that key to config.json works too.",
            )

    def _check_vision_encoder(self) -> None:
        context = self.context
        if context.images and self.images_see_ahead:
            context.require(Feature.IMAGE_SPANS, "images whose tokens see one another")
        num_fed = len(self.vision_encoder.deepstack) if self.vision_encoder else 0
        if num_fed > len(context.groups.local_layers(self.num_layers)):
            raise UnsupportedError(f"ATOM needs the {num_fed} layers that take images in one stage. Use fewer stages.")

    def _check_audio_encoder(self) -> None:
        if self.audio_encoder is None:
            return
        self.context.require_one_stage("a model that takes audio")
        if self.context.groups.dp.size > 1:
            raise UnsupportedError("ATOM does not support a model that takes audio under DP attention. Use TP instead.")
        if self.context.speculation:
            raise UnsupportedError(
                "ATOM has no drafter for a model that takes audio, beyond its default drafts. Leave speculation out."
            )

    def _build_lm_head(self) -> None:
        groups = self.context.groups
        if groups.is_last_stage or self.is_tied:
            self.lm_head = LMHead(self.context, self.vocab_size, self.hidden_size)
        if not self.is_tied:
            return
        # A stage that needs only one of the two declares both, since the weight may be stored under either name.
        if not groups.is_first_stage:
            self.model.embed_tokens = Embedding(self.context, self.vocab_size, self.hidden_size)
            self.model.embed_tokens.rows = self.lm_head.rows
        self.lm_head.tie(self.model.embed_tokens)

    def _build_mtp(self, config: Config) -> nn.ModuleDict:
        context = self.context
        if context.speculation and (context.groups.pp.size > 1 or context.groups.pcp.size > 1):
            raise UnsupportedError("ATOM does not support speculative decoding under PP or PCP. Use TP instead.")
        if context.speculation != "head":
            return nn.ModuleDict()
        if not self.draft_layers(config):
            raise cannot_load("config.json says that it has no MTP head", NO_HEAD_REMEDY)
        return nn.ModuleDict({str(self.num_layers): self.build_draft_head(config, context)})

    def _skipped(self, config: Config) -> list[str]:
        patterns = [*skipped.NEVER_USED, *self.unused_tensors(config)]
        patterns += skipped.of_other_stages(self.context.groups, self.num_layers)
        patterns.append(skipped.BESIDE_DRAFT_HEAD if self.mtp else skipped.DRAFT_HEADS)
        if "^model.layers.{}." in self.head_renames:  # the family stores its heads as further layers
            patterns += [skipped.layer(self.num_layers + head) for head in range(self.draft_layers(config))]
        if self.context.task != "generate":
            patterns.append(skipped.OUTPUT_LAYER)
        if self.vision_encoder is None:
            patterns.append(skipped.VISION_ENCODER)
        return patterns
