"""Checks the tensors of a weight update, and stages them. Nothing here touches the running model."""

import difflib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from samebits.backends.program import Program, Weight
from samebits.engine.loading import Loader
from samebits.errors import InvalidRequestError, StartupError
from samebits.models.family import HEAD_NAME, Family
from samebits.models.files import ModelFiles
from samebits.models.in_memory import InMemory
from samebits.models.naming import IGNORED_NAMES, MissingTensorError, NamedTensors, Translated
from samebits.models.pretrained import PretrainedModel, get_tied_pair

type NewWeights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]


class Stager:
    def __init__(self, family: Family, program: Program, loader: Loader) -> None:
        self._family, self._loader, self._weights = family, loader, program.weights()
        self._embedding, self._head = get_tied_pair(program)
        self._is_tied = self._head not in self._weights

    def stage(self, new: NewWeights, kept: Mapping[str, str]) -> dict[str, str]:
        """Return the digests of the whole new model. `kept` has those of the tensors that may be left out."""
        try:
            if isinstance(new, str | os.PathLike):
                return self._stage_directory(os.fspath(new), kept)
            return self._stage_tensors(_iterate_tensors(new), kept, self._family)
        except (StartupError, OSError) as error:
            hint = "; the update is not marked as partial" * isinstance(error, MissingTensorError)
            raise InvalidRequestError(f"the update has changed nothing: {error}{hint}", "weights") from None

    def _stage_directory(self, directory: str, kept: Mapping[str, str]) -> dict[str, str]:
        if not os.path.isdir(os.path.expanduser(directory)):
            raise StartupError(f"there is no directory {directory!r}")
        pretrained = PretrainedModel(ModelFiles(directory), self._loader.dtype, self._family)
        self._check_family(pretrained.family)
        if kept:
            digests = self._stage_tensors([pretrained.tensors], kept, pretrained.family)
        else:
            program = pretrained.record_program()
            self._check_tie(self._head not in program.weights(), pretrained.family)
            digests = self._loader.stage(pretrained.open_weights(program), self._weights, only_finite=True)
        pretrained.tensors.verify_unchanged()
        return digests

    def _stage_tensors(
        self, sources: Iterable[NamedTensors], kept: Mapping[str, str], family: Family
    ) -> dict[str, str]:
        """Unlike a whole directory, these may hold no unknown name: it is probably a misspelled weight."""
        digests: dict[str, str] = {}
        head_digest = None
        for stored in sources:
            weights = dict.fromkeys(weight for name in stored for weight in self._get_weights(name))
            source = Translated(stored, family, {self._embedding: self._head} if self._is_tied else {})
            if self._is_tied and self._head in weights:
                del weights[self._head]
                head_digest = self._loader.digest(source, self._head)
                if not kept and self._embedding.name not in digests:  # The head may be the only copy.
                    weights[self._embedding] = None
            digests |= self._loader.stage(source, weights, only_finite=True)
        if not digests:
            tie = f"; its head is tied to {self._embedding.name}, so send that" * bool(head_digest)
            raise StartupError(f"it holds no tensor of this model{tie}")
        digests = {**kept, **digests}
        if missing := [weight.name for weight in self._weights if weight.name not in digests]:
            more = f" and {len(missing) - 1} more" * (len(missing) > 1)
            raise MissingTensorError(f"it lacks the tensor {missing[0]}{more}")
        head_digest = digests.get(HEAD_NAME, head_digest)
        is_head_equal = head_digest in (None, digests[self._embedding.name])
        self._check_tie(family.tie_word_embeddings and is_head_equal, family)
        return digests

    @cached_property
    def _weights_by_name(self) -> dict[str, list[Weight]]:
        """By normalized name. A tensor of stacked experts holds many weights."""
        weights = defaultdict(list)
        for weight in dict.fromkeys([*self._weights, self._head]):
            for location in self._family.places(weight):
                weights[location.tensor.name].append(weight)
        return dict(weights)

    def _get_weights(self, stored_name: str) -> list[Weight]:
        name = self._family.normalize_name(stored_name) or ""
        if name in self._weights_by_name or IGNORED_NAMES.search(stored_name):
            return self._weights_by_name.get(name, [])
        nearest = difflib.get_close_matches(stored_name[:200], self._weights_by_name, 1)
        hint = "".join(f"; the nearest is {each}" for each in nearest)
        raise StartupError(f"the model has no tensor {stored_name[:200]}{hint}")

    def _check_family(self, family: Family) -> None:
        """A fresh engine would follow the update's config.json, and so would answer differently."""
        running, updated = self._family.copy_with_tie(False), family.copy_with_tie(False)
        if updated != running and updated.record().ops != running.record().ops:
            keys = [key for key, value in updated if getattr(running, key, None) != value]
            difference = ", ".join(keys) if type(updated) is type(running) else "model_type"
            raise StartupError(
                f"its config.json describes another model than the one that runs: see {difference}"
            )

    def _check_tie(self, is_tied: bool, family: Family) -> None:
        """`is_tied` is what a fresh engine would do. The memory layout and the fingerprint depend on it."""
        if is_tied == self._is_tied:
            return
        embedding = self._embedding.name
        if is_tied:
            problem = f"it ties {HEAD_NAME} to {embedding} (tie_word_embeddings), and this model has both"
        elif family.tie_word_embeddings:
            problem = f"{HEAD_NAME} differs from {embedding}, to which this model ties it"
        else:
            problem = f"tie_word_embeddings is false in its config.json, and this model ties {HEAD_NAME}"
        raise StartupError(f"{problem}; only a restart can tie or untie the head")


def _iterate_tensors(new: object) -> Iterator[InMemory]:
    """An iterator's tensors are taken one by one, so it may reuse a buffer for the next."""
    if not isinstance(new, Iterable):
        raise StartupError("give a directory, a mapping of names to tensors, or an iterator of such pairs")
    for pair in new.items() if isinstance(new, Mapping) else new:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise StartupError("each item must be a name and a tensor")
        yield InMemory(*pair)
