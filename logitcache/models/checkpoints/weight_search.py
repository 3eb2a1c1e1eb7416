"""Finds a network's weights among a checkpoint's tensors, under whatever keys and prefixes they lie."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from logitcache import console
from logitcache.errors import ConfigError, some
from logitcache.models.checkpoints import stated_settings
from logitcache.models.checkpoints.weights_file import Checkpoint
from logitcache.models.weights import State, fingerprint_of, is_counter

# Tensors that trainers, losses and profilers leave among a model's own.
_BYSTANDER = re.compile(r"n_averaged|(criterion|loss\w*)\..*|(.*\.)?total_(ops|params)")
_OPTIMIZER = re.compile(r"(.*\.)?(\w*optim\w*|opt)\..*")
_AVERAGE = re.compile(r"(?<![a-z])ema(?![a-z])", re.I)
_POOLING = re.compile(r"pool|(?<![a-z])gem(?![a-z])", re.I)
_BOOKKEEPING = re.compile(r"criteri|loss|metric|acc|class_weight|step|epoch|decay|init|queue", re.I)
_HEAD = re.compile(r"head|fc|classif|linear|logit|out", re.I)


@dataclass(frozen=True)
class Found:
    """The tensors under one prefix."""

    prefix: str
    state: State  # under the network's own names
    sources: set[str]  # their full names in the file
    missing: int  # how many of the network's tensors are not among them, its classifier aside


class Search:
    """Looks for one network's weights in one checkpoint."""

    def __init__(
        self, checkpoint: Checkpoint, module: nn.Module, head: list[str], convert: Callable[[State], State] | None
    ) -> None:
        """`head` names the classifier's layers. `convert` translates the key names of the architecture's authors."""
        self._checkpoint = checkpoint
        self._is_a_runs_own = checkpoint.has("identity", "serial")
        self._head = head
        self._convert = convert
        self._own = {key: getattr(tensor, "shape", ()) for key, tensor in module.state_dict().items()}
        in_head = tuple(f"{layer}." for layer in head)
        self._required = {key for key in self._own if not key.startswith(in_head) and not is_counter(key)}
        self._required = self._required or set(self._own)  # a network that is nothing but its classifier
        self._tensors = [each for each in checkpoint.tensors() if not _OPTIMIZER.fullmatch(each[0])]

    def run(self, architecture: str, choice: str | None, fingerprint: str | None = None) -> Found:
        """Of several models, the user's `choice` of a key picks one, or else the `fingerprint` of a cache's teacher."""
        candidates = self._candidates()
        if choice is not None:
            offered = _short_names([found.prefix for found in candidates if not found.missing])
            candidates = [found for found in candidates if f".{choice}." in f".{found.prefix}."]
            if not candidates:
                hint = f" It has {some(offered)}." if any(offered) else ""
                raise ConfigError(f"{self._checkpoint.path} has no model under '{choice}'.{hint}")
        whole = _distinct([found for found in candidates if not found.missing])
        if not whole:  # loading the nearest will name what it lacks
            return min(candidates, key=lambda found: found.missing)
        same = [found for found in whole if fingerprint and self._fingerprint(found) == fingerprint]
        chosen = choice is not None or bool(same)
        whole = same[:1] or self._preferred(whole)
        if len(whole) > 1:
            names = _short_names([found.prefix for found in whole])
            raise ConfigError(
                f"{self._checkpoint.path} holds {len(whole)} models that fit: {some(names)}. "
                f"Choose one, as in {architecture}#{names[0]}@{self._checkpoint.path}"
            )
        other_models = set().union(*(found.sources for found in candidates if not found.missing))
        found = self._with_head(whole[0], other_models, architecture, chosen=chosen)
        known = other_models | found.sources
        left = [name for _, name, tensor in self._tensors if tensor.ndim > 1 and name not in known]
        if left and not self._is_a_runs_own:
            console.say(f"Leaving out weights in {self._checkpoint.path} that lie beside the model: {some(left, 3)}.")
        if not self._is_a_runs_own:
            self._warn_of_small_layers(found, known, architecture, chosen=chosen)
        return found

    def _fingerprint(self, found: Found) -> str:
        return fingerprint_of({key: found.state[key] for key in self._own if key in found.state})

    def _warn_of_small_layers(self, found: Found, known: set[str], architecture: str, *, chosen: bool) -> None:
        """A learned pooling or a temperature in the network's own state_dict has changed its outputs."""
        sections = {section for section, name, _ in self._tensors if name in found.sources}
        beside = {name: tensor for section, name, tensor in self._tensors if section in sections and name not in known}
        large = {_branch(name, found.prefix) for name, tensor in beside.items() if tensor.squeeze().ndim > 1}
        small = [
            name
            for name, tensor in beside.items()
            if tensor.is_floating_point()
            and _branch(name, found.prefix) not in large
            and not (_BOOKKEEPING.search(name) or stated_settings.is_normalization(name))
        ]
        if not small:
            return
        fact = f"{self._checkpoint.path} has {some(small, 3)} beside the {architecture}, which has no place for that."
        if any(map(_POOLING.search, small)) and not chosen:
            raise ConfigError(
                f"{fact} Give the whole model as py:module:factory@FILE, or leave the layer out with "
                f"{architecture}#{found.prefix.rstrip('.')}@FILE."
            )
        console.warn(f"{fact} If it acts on the inputs or outputs, give the whole model as py:module:factory@FILE.")

    def _candidates(self) -> list[Found]:
        """Tries every prefix that enough tensors share, be it from wrapping keys or from wrapping modules."""
        counts = Counter(name[: dot.end()] for _, name, _ in self._tensors for dot in re.finditer(r"\.", name))
        prefixes = ["", *(prefix for prefix, count in counts.items() if 2 * count >= len(self._required))]
        longest = max(self._own, key=len, default="")
        prefixes += [name.removesuffix(longest) for _, name, _ in self._tensors if name.endswith(longest)]
        candidates = [self._under(prefix) for prefix in dict.fromkeys(prefixes)]
        # Converting may strip a prefix too, and so find the same weights twice. The longer prefix is the true one.
        whole = [found.prefix for found in candidates if not found.missing]
        return [
            found
            for found in candidates
            if self._required <= {name.removeprefix(found.prefix) for name in found.sources}
            or not any(other != found.prefix and other.startswith(found.prefix) for other in whole)
        ]

    def _under(self, prefix: str) -> Found:
        entries = [
            (section, name, self._own_spelling(name.removeprefix(prefix)), tensor)
            for section, name, tensor in self._tensors
            if name.startswith(prefix)
        ]
        # Other dictionaries under the same prefix, such as a scheduler's, are no part of the model.
        sections = {section for section, _, key, _ in entries if key in self._own}
        entries = [
            (section, name, key, tensor)
            for section, name, key, tensor in entries
            if key in self._own or ((section in sections or not sections) and not _BYSTANDER.fullmatch(key))
        ]
        state = {key: tensor for _, _, key, tensor in entries}
        if self._convert and self._misfits(state):
            state = min(state, self._convert(state), key=self._misfits)
        return Found(prefix, state, {name for _, name, _, _ in entries}, len(self._required - state.keys()))

    def _own_spelling(self, key: str) -> str:
        """Drops what torch.compile and DataParallel insert where they wrap a part of a model."""
        inner = re.sub(r"(?<=\.)(module\.|_orig_mod\.)+", "", key)
        return inner if key not in self._own and inner in self._own else key

    def _misfits(self, state: State) -> int:
        return len(self._required - state.keys()) + len(state.keys() - self._own.keys())

    def _preferred(self, whole: list[Found]) -> list[Found]:
        """Keeps the weights that the file's writer means for inference, where that is known."""
        keys: tuple[str, ...] = ()
        if self._is_a_runs_own:
            keys = ("exported.", "model_ema.", "model.")
        elif self._checkpoint.has("pytorch-lightning_version") or self._checkpoint.has("meta", "ema_state_dict"):
            keys = ("state_dict.",)  # Lightning and mmengine put the average there, and the last weights elsewhere
        for key in keys:
            if under_key := [found for found in whole if found.prefix.startswith(key)]:
                whole = under_key
                break
        # An AveragedModel that has averaged nothing yet still holds the weights from before the training.
        counts = [(name, tensor) for _, name, tensor in self._tensors if name.endswith("n_averaged")]
        idle = tuple(name.removesuffix("n_averaged") + "module." for name, count in counts if not count.any())
        whole = [found for found in whole if not found.prefix.startswith(idle)] or whole
        averages = [found for found in whole if _AVERAGE.search(found.prefix)]
        if len(averages) == 1 and len(whole) <= 2:
            console.say(f"Using the moving average ('{averages[0].prefix.rstrip('.')}') in {self._checkpoint.path}.")
            return averages
        return whole

    def _with_head(self, found: Found, taken: set[str], architecture: str, *, chosen: bool) -> Found:
        """Looks at the layers beside the network: one may be its classifier, or a further one on top of it."""
        beside = {name: tensor for _, name, tensor in self._tensors if name not in taken}
        layers = _linear_layers(beside, found.prefix)
        if len(self._head) != 1:
            return found
        head, state = self._head[0], dict(found.state)
        if f"{head}.weight" in state:
            on_top = [name for name in layers if beside[f"{name}.weight"].shape[1] == len(state[f"{head}.weight"])]
            if on_top and not chosen and not self._is_a_runs_own:
                raise ConfigError(
                    f"{self._checkpoint.path} has the layer '{on_top[0]}' beside the {architecture} under "
                    f"'{found.prefix}', and it fits on that network's outputs. Give the whole model as "
                    f"py:module:factory@FILE, or leave the layer out with "
                    f"{architecture}#{found.prefix.rstrip('.')}@FILE."
                )
            return found
        # A classifier that was replaced by Sequential(Dropout, Linear), or put beside a headless backbone.
        strays = {key: state.pop(key) for key in found.state if key not in self._own}
        pool = strays or ({} if self._is_a_runs_own else beside)
        layers = _linear_layers(strays, "") if strays else layers
        if len(layers) != 1 or not _HEAD.search(layers[0]):
            return found
        if pool[f"{layers[0]}.weight"].shape[1:] != self._own.get(f"{head}.weight", ())[1:]:
            return found
        parts = {part: f"{layers[0]}.{part}" for part in ("weight", "bias")}
        family = f"{layers[0].rpartition('.')[0]}." if layers[0].rpartition(".")[2].isdecimal() else layers[0]
        others = [name for name in pool if name not in parts.values() and not is_counter(name)]
        if any(strays or name.startswith(family) or name.endswith("running_var") for name in others):
            return found  # the head has more to it than one linear layer
        console.say(f"Using '{layers[0]}' in {self._checkpoint.path} as the classifier of {architecture}.")
        weight = pool[parts["weight"]]
        state[f"{head}.weight"] = weight
        if parts["bias"] in pool or f"{head}.bias" in self._own:
            state[f"{head}.bias"] = pool.get(parts["bias"], torch.zeros(len(weight)))
        return Found(found.prefix, state, found.sources | set(parts.values()), 0)


def _branch(name: str, network_prefix: str) -> str:
    """Returns the module or dictionary that parts from the network's own, and holds this tensor."""
    parts = name.split(".")
    shared = next((n for n, (a, b) in enumerate(zip(parts, network_prefix.split("."))) if a != b), 0)
    return ".".join(parts[: shared + 1])


def _linear_layers(tensors: State, network_prefix: str) -> list[str]:
    """Returns the names of the linear layers, except those of another convolutional or transformer network."""
    networks = {_branch(name, network_prefix) for name, tensor in tensors.items() if tensor.ndim > 2}
    return [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.ndim == 2 and _branch(name, network_prefix) not in networks
    ]


def _distinct(candidates: list[Found]) -> list[Found]:
    """Drops a model that is stored a second time."""
    kept: list[Found] = []
    for found in candidates:
        if not any(
            found.state.keys() == other.state.keys()
            and all(torch.equal(tensor, other.state[key]) for key, tensor in found.state.items())
            for other in kept
        ):
            kept.append(found)
    return kept


def _short_names(prefixes: list[str]) -> list[str]:
    """Returns the prefixes without the leading and trailing keys that all of them share."""
    names = [prefix.rstrip(".").split(".") for prefix in prefixes]
    for end in (0, -1):
        while len(names) > 1 and all(len(name) > 1 and name[end] == names[0][end] for name in names):
            names = [name[1:] if end == 0 else name[:-1] for name in names]
    return [".".join(name) for name in names]
