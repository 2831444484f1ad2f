"""A model directory, interpreted as `from_pretrained` of transformers does, at start-up and in an update."""

import logging
from functools import cached_property

import numpy as np

from samebits.backends.program import Embed, Program, Weight
from samebits.backends.tensors import convert, iterate_row_ranges
from samebits.errors import StartupError
from samebits.models import family_of
from samebits.models.checkpoint import Safetensors, find_weight_files
from samebits.models.family import HEAD_NAME, Family
from samebits.models.files import ModelFiles
from samebits.models.naming import Translated

logger = logging.getLogger(__name__)


class PretrainedModel:
    """Opens the weight files, and so downloads them, only when they are first needed."""

    def __init__(self, files: ModelFiles, dtype: str, running_family: Family | None = None) -> None:
        """An update gives `running_family`, which applies if the directory has no config.json."""
        if files.has_file("adapter_config.json"):
            raise StartupError(_describe_adapter(files))
        self.files, self._dtype, self._is_update = files, dtype, running_family is not None
        self._config = files.json("config.json")
        if running_family and not self._config:
            self.family = running_family
        else:
            files.require("config.json")
            self.family = family_of(self._config)

    @cached_property
    def tensors(self) -> Safetensors:
        paths = find_weight_files(self.files, self._config.get("transformers_weights"))
        return Safetensors(paths, record_checksums=self._is_update)

    def record_program(self) -> Program:
        return self.untie_distinct_head(self.family.record())

    def untie_distinct_head(self, program: Program) -> Program:
        """`tie_word_embeddings` does not apply to a stored head that differs from the stored embedding.

        Returns `program` itself, which `family` has recorded, in every other case.
        """
        if self.family.tie_word_embeddings and self._has_distinct_head(*get_tied_pair(program)):
            logger.warning(
                "%s has tie_word_embeddings, but its %s differs from the embedding; using both as stored",
                self.files.name,
                HEAD_NAME,
            )
            return self.family.copy_with_tie(False).record()
        return program

    def open_weights(self, program: Program) -> Translated:
        """The source of all the weights of `program`, which `record_program` has returned."""
        weights, (embedding, head) = program.weights(), get_tied_pair(program)
        # `safetensors.torch.save_model` stores a tied pair under the name of the head.
        source = Translated(self.tensors, self.family, {} if head in weights else {embedding: head})
        source.require(weights)
        if unused := source.list_unused_names([*weights, head]):
            message = "Ignoring %d tensors of %s that the model in config.json does not have, such as %.200s"
            logger.warning(message, len(unused), self.files.name, unused[0])
        return source

    def _has_distinct_head(self, embedding: Weight, head: Weight) -> bool:
        source = Translated(self.tensors, self.family)
        if embedding not in source or head not in source:
            return False
        source.check(embedding)
        source.check(head)
        for start, stop in iterate_row_ranges(embedding):
            first, second = source.read(embedding, start, stop), source.read(head, start, stop)
            if _are_identical(first, second):  # The usual case needs no conversion.
                continue
            if not _are_identical(convert(first, self._dtype), convert(second, self._dtype)):
                return True
        return False


def get_tied_pair(program: Program) -> tuple[Weight, Weight]:
    """The embedding, and the head as a weight of its own, whether or not `program` ties them."""
    embedding = next(op.table for op in program.ops if isinstance(op, Embed))
    return embedding, Weight(HEAD_NAME, embedding.shape)


def _are_identical(first: np.ndarray, second: np.ndarray) -> bool:
    bits = f"u{first.itemsize}"
    return first.dtype == second.dtype and np.array_equal(first.view(bits), second.view(bits))


def _describe_adapter(files: ModelFiles) -> str:
    base_model = files.json("adapter_config.json").get("base_model_name_or_path")
    problem = f"{files.name} holds a PEFT adapter (adapter_config.json)"
    problem += f" for {base_model!s:.200}" if base_model else ""
    solution = "merge it with merge_and_unload(), and save the result to a directory without that file"
    return f"{problem}, and adapters are not supported; {solution}"
