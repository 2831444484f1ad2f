"""Writes the manual's tables of settings and metrics from their definitions: `make docs`."""

import json
import re
from pathlib import Path
from unittest.mock import MagicMock

from samebits.cluster.config import RouterConfig
from samebits.cluster.fleet import Fleet
from samebits.config import CacheTransceiverConfig, KvCacheConfig, Settings, SpeculativeConfig
from samebits.server.metrics import Metrics

DOCS = Path(__file__).parents[1] / "docs"
GENERATED = re.compile(r"(?<=<!-- Made by `make docs` -->\n).*(?=<!-- End -->)", re.S)


def table(title, header, rows):
    lines = ["| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(["", f"## {title}", "", *lines, ""])


def setting(name, field, schema):
    choices = [choice for kind in schema.get("anyOf", [schema]) for choice in kind.get("enum", [])]
    has_default = not (field.is_required() or field.default_factory or field.default is None)
    default = f"`{json.dumps(field.default)}`".replace('"', "") if has_default else ""
    meaning = field.description.replace("<think>", "`<think>`")
    return f"`{name}`", default, meaning + f" One of {', '.join(f'`{c}`' for c in choices)}." * bool(choices)


def settings():
    groups = {
        "The engine": Settings,
        "`kv_cache_config`": KvCacheConfig,
        "`speculative_config`": SpeculativeConfig,
        "`cache_transceiver_config`": CacheTransceiverConfig,
    }
    for title, model in groups.items():
        schemas = model.model_json_schema()["properties"]
        rows = [setting(name, field, schemas[name]) for name, field in model.model_fields.items()]
        yield table(title, ["Key", "Default", "Meaning"], rows)


def metrics():
    router = RouterConfig.parse({"generation_servers": {"urls": ["127.0.0.1:1"]}})
    owners = {
        "A server or worker": Metrics(MagicMock(), None),
        "The router": Fleet(router, MagicMock(), False),
    }
    for title, owner in owners.items():
        rows = [
            (f"`{metric.name}{'_total' * (metric.type == 'counter')}`", metric.type, metric.documentation)
            for metric in owner.registry.collect()
        ]
        yield table(title, ["Name", "Type", "Meaning"], rows)


def pages():
    """Each page's path, and the text that it should have."""
    for tables in (settings, metrics):
        path = DOCS / f"{tables.__name__}.md"
        before, after = GENERATED.split(path.read_text())
        yield path, before + "".join(tables()) + "\n" + after


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
