"""Checkpoints for tests: the real one, copies of it, and small random ones."""

import functools
import json
import shutil

from support import EOS, MODEL

from samebits.models.files import ModelFiles


@functools.cache
def model_folder():
    files = ModelFiles(MODEL)
    files.require("model.safetensors")
    return files.folder


def copy_model(source, target):
    """The weights are linked, so replace them rather than write to them."""
    target.mkdir(exist_ok=True)
    for path in source.iterdir():
        if path.suffix == ".safetensors":
            (target / path.name).symlink_to(path.resolve())
        else:
            shutil.copyfile(path, target / path.name)
    return target


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_model(folder, family="Llama", tokenizer=True, seed=0, **config):
    """A small checkpoint with SmolLM2's tokenizer. Returns the transformers model too."""
    import torch
    import transformers

    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    rest = {
        "num_key_value_heads": 2,
        "vocab_size": 49_152,
        "max_position_embeddings": 8192,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**shape | rest | config)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():  # Biases and gains start at values that would hide a fault.
        parameter.data = (torch.randn_like(parameter) * 0.2 + (parameter.ndim == 1) * 0.5).bfloat16().float()
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json") if tokenizer else ():
        shutil.copyfile(model_folder() / name, folder / name)
    return model


def truncate_tokenizer(directory, vocab_size):
    """Keep the first `vocab_size` tokens of a BPE tokenizer, which then loads and samples much faster."""
    path = directory / "tokenizer.json"
    bpe = json.loads(path.read_text())["model"]
    vocab = {token: index for token, index in bpe["vocab"].items() if index < vocab_size}
    merges = [merge for merge in bpe["merges"] if merge.replace(" ", "") in vocab]
    edit_json(path, model=bpe | {"vocab": vocab, "merges": merges})


def reference_logits(model, tokens):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].double().numpy()
