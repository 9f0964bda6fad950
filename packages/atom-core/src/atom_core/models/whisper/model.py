"""Whisper (Radford et al., 2022), and Distil-Whisper."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.names import GENERATION_CONFIG
from atom_core.errors import cannot_load
from atom_core.layers.context import Context
from atom_core.layers.linear import Linear
from atom_core.models.base.language_model import LanguageModel
from atom_core.models.whisper.encoder import WhisperEncoder
from atom_core.models.whisper.stack import TextStack, half_of
from atom_core.runtime.audio import TranscriptRules


class Whisper(LanguageModel):
    """A decoder that attends to the encoding of one window of audio."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "num_mel_bins": 80,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "tie_word_embeddings": True,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"activation_function": ["gelu"], "scale_embedding": [False]}
    renames: ClassVar[Mapping[str, str]] = {
        "^model.encoder.conv": "audio_encoder.conv",
        "^model.encoder.": "audio_encoder.stack.",
        "^model.decoder.": "model.",
        ".embed_positions.weight$": ".embed_positions",
        ".out_proj.": ".o_proj.",
        "^proj_out.": "lm_head.",
    }

    def __init__(self, whole: Config, context: Context) -> None:
        super().__init__(whole, context)
        # The released weights were float16, and are stored as float32.
        for module in (*self.model.modules(), self.lm_head):
            if isinstance(module, Linear):
                module.narrows = True

    def with_defaults(self, config: Config) -> Config:
        return half_of(super().with_defaults(config), "decoder")

    def build_decoder(self, config: Config, context: Context) -> TextStack:
        return TextStack(config, context, config.integer("max_source_positions"))

    def build_audio_encoder(self, config: Config, context: Context) -> WhisperEncoder:
        return WhisperEncoder(config, context)

    def transcript_rules_in(self, folder: Path) -> TranscriptRules:
        file = folder / GENERATION_CONFIG
        config = Config(read_json(file) if file.exists() else {}, file=GENERATION_CONFIG)
        if not config.has("no_timestamps_token_id"):
            raise cannot_load(
                f"it has no {GENERATION_CONFIG} with a no_timestamps_token_id",
                "Copy that file from the Whisper model that this one was trained from.",
            )
        keys = ("eos_token_id", "decoder_start_token_id", "no_timestamps_token_id")
        end_of_text, start, no_timestamps = (config.integer(key) for key in keys)
        if not end_of_text < start < no_timestamps < self.vocab_size:
            raise config.invalid(keys[-1], f"must follow {keys[0]} and {keys[1]}, within the vocabulary")
        suppressed = (self._token_ids(config, key) for key in ("suppress_tokens", "begin_suppress_tokens"))
        return TranscriptRules(end_of_text, start, no_timestamps, *suppressed)

    def _token_ids(self, config: Config, key: str) -> list[int]:
        token_ids = config.integers(key, [])
        if max(token_ids, default=0) >= self.vocab_size:
            raise config.invalid(key, f"the vocabulary has only {self.vocab_size} tokens")
        return token_ids
