"""What a model family is: the fields of its `config.json`, and the program that they describe."""

from abc import abstractmethod
from typing import Literal, Self

from pydantic import BaseModel, field_validator

from samebits.backends.program import Program, Weight
from samebits.models.naming import Place

HEAD_NAME = "lm_head.weight"
# The names in transformers for the tanh approximation of GELU.
TanhGelu = Literal["gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate"]


class Family(BaseModel):
    """Defaults are those of transformers. A value that is not supported must fail validation."""

    tie_word_embeddings: bool = False
    # Keys that transformers reads for every family.
    is_causal: Literal[True] = True
    per_layer_config: object = None
    configuration_files: object = None

    @field_validator("per_layer_config", "configuration_files")
    @classmethod
    def _reject_overrides(cls, overrides: object) -> None:
        if overrides:
            raise ValueError("overrides of the values in config.json are not supported")

    @abstractmethod
    def record(self) -> Program: ...

    def copy_with_tie(self, is_tied: bool) -> Self:
        return self.model_copy(update={"tie_word_embeddings": is_tied})

    def normalize_name(self, name: str) -> str | None:
        """The name that `places` uses for a stored tensor, or None if the model cannot have it.

        transformers adds or removes the base model's prefix once, if a parameter then matches.
        """
        name = name.removeprefix("model.")
        return name if name == HEAD_NAME or name.startswith("model.") else f"model.{name}"

    def places(self, weight: Weight) -> list[Place]:
        """The layouts in which checkpoints store a weight, under normalized names."""
        return [Place(weight)]
