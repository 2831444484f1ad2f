"""The files of a model, in a folder or on the Hugging Face hub."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samebits.errors import StartupError
from samebits.progress import Bar

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "adapter_config.json",
    "model.safetensors.index.json",
]
_MAX_TIMEOUT_SECONDS = 24 * 86_400  # poll() takes milliseconds as a 32-bit integer.


class _NoBar(Bar):
    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


class ModelFiles:
    """Downloads only the files that are needed, all from one commit."""

    def __init__(self, model: str, revision: str | None = None) -> None:
        self.name, self.folder = model, Path(os.path.expanduser(model))
        self._on_hub = not os.path.isdir(self.folder)
        if self._on_hub:
            if os.path.exists(self.folder):
                raise StartupError(f"{model} is a file; give the folder that holds config.json")
            if not _HUB_ID.fullmatch(model):
                raise StartupError(f"there is no folder {model!r}")
            self.folder = self._fetch_small_files(revision)

    def has_file(self, name: str) -> bool:
        """Downloads nothing: the hub client has cached the repository's listing with the small files."""
        if (self.folder / name).is_file():
            return True
        if not self._on_hub:
            return False
        with self._hub() as hub:
            try:
                listing = hub.get_cached_repo_tree(self.name, revision=self.folder.name)
            except hub.errors.CachedRepoTreeNotFoundError:  # Offline, with a cache from another program.
                return False
        return any(file.path == name for file in listing)

    def require(self, *names: str) -> list[Path]:
        for name in names:
            if self._on_hub and name not in _SMALL_FILES and not (self.folder / name).is_file():
                self._fetch(name)
            if not (self.folder / name).is_file():
                raise StartupError(f"{self.name} has no {name}")
        return [self.folder / name for name in names]

    def text(self, name: str) -> str | None:
        return read_text(self.folder / name) if (self.folder / name).is_file() else None

    def json(self, name: str) -> dict[str, Any]:
        """The object in a file, or an empty one if there is no such file."""
        text = self.text(name)
        try:
            content = {} if text is None else json.loads(text)
        except ValueError as error:
            raise StartupError(f"{self.folder / name} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise StartupError(f"{self.folder / name} does not hold a JSON object")
        return content

    def _fetch_small_files(self, revision: str | None) -> Path:
        with self._hub() as hub:
            options = {"revision": revision, "allow_patterns": _SMALL_FILES, "tqdm_class": _NoBar}
            return Path(hub.snapshot_download(self.name, **options))

    def _fetch(self, name: str) -> None:
        """With a progress bar."""
        with self._hub() as hub:
            hub.hf_hub_download(self.name, name, revision=self.folder.name)  # The snapshot's commit.

    @contextmanager
    def _hub(self) -> Iterator[Any]:
        import huggingface_hub  # Slow to import, and folders do without it.
        from huggingface_hub import constants

        # The client reads these from the environment, prefers them to its arguments, and passes them
        # to poll(), where a larger value raises OverflowError on each new connection.
        constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
        try:
            yield huggingface_hub
        except Exception as error:  # The hub, its HTTP client and the disk share no base class.
            cause = str(error).strip().partition("\n")[0]
            problem = f"{self.name} is no folder, and the hub did not give it (check the id and HF_TOKEN)"
            raise StartupError(f"{problem}: {cause}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or "it is not UTF-8 text; unpack it, or save it as UTF-8"
        raise StartupError(f"cannot read {path}: {cause}") from None
