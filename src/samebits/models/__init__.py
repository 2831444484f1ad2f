"""Model families, one file each, and the reading of their checkpoints."""

from typing import Any

from pydantic import ValidationError

from samebits.backends.program import Program
from samebits.errors import StartupError
from samebits.models.family import Family
from samebits.models.gemma3 import Gemma3, Gemma3WithVision
from samebits.models.gpt2 import Gpt2
from samebits.models.llama import Llama
from samebits.models.mistral import Mistral
from samebits.models.mixtral import Mixtral
from samebits.models.qwen2 import Qwen2
from samebits.models.qwen3 import Qwen3
from samebits.models.qwen3_moe import Qwen3Moe
from samebits.schema import explain

# By `model_type`: the name of the class in transformers, and the family.
FAMILIES: dict[str, tuple[str, type[Family]]] = {
    "llama": ("LlamaForCausalLM", Llama),
    "mistral": ("MistralForCausalLM", Mistral),
    "ministral": ("MinistralForCausalLM", Mistral),
    "mixtral": ("MixtralForCausalLM", Mixtral),
    "qwen2": ("Qwen2ForCausalLM", Qwen2),
    "qwen3": ("Qwen3ForCausalLM", Qwen3),
    "qwen3_moe": ("Qwen3MoeForCausalLM", Qwen3Moe),
    "gemma3_text": ("Gemma3ForCausalLM", Gemma3),
    "gemma3": ("Gemma3ForConditionalGeneration", Gemma3WithVision),
    "gpt2": ("GPT2LMHeadModel", Gpt2),
}


def record_program(config: dict[str, Any]) -> Program:
    """The program of the model that a `config.json` describes."""
    return family_of(config).record()


def family_of(config: dict[str, Any]) -> Family:
    family_class = _select_family_class(config)
    if quantization := config.get("quantization_config") or config.get("quantization"):
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        problem = f"quantized checkpoints ({method or 'of any kind'}) are not supported"
        raise StartupError(f"{problem}; these are: bf16, fp16, fp32")
    try:
        return family_class.model_validate(config)
    except ValidationError as error:
        raise StartupError(f"config.json: {explain(error.errors()[0])[1]}") from None


def _select_family_class(config: dict[str, Any]) -> type[Family]:
    """`model_type` decides, as in transformers. `architectures` may name a wrapper, such as FSDP's."""
    architectures = config.get("architectures")
    if config.get("model_type") is None and isinstance(architectures, list) and architectures:
        key, name, classes = "architecture", str(architectures[0]), dict(FAMILIES.values())
    else:
        key, name = "model_type", str(config.get("model_type"))
        classes = {model_type: family_class for model_type, (_, family_class) in FAMILIES.items()}
    if name not in classes:
        raise StartupError(f"config.json: the {key} {name} is not supported; these are: {', '.join(classes)}")
    return classes[name]
