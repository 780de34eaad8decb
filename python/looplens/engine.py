"""Generating, capturing and steering, over the server's `POST /api/arrays`."""

import io
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from .run import Array, Vector
from .server import Client, LooplensError, Server


@dataclass(frozen=True, eq=False)
class Steer:
    """A push of length `alpha` times `scale`, or with no scale, times the vector's own length.

    A run's `Vector` supplies its site and its mean norm as the defaults.
    """

    vector: Vector | ArrayLike
    at: str | None = None
    alpha: float = 1.0
    scale: float | Literal["token"] | None = None
    project_out: bool = False
    positions: str = "all"

    def _body(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        if not isinstance(self.vector, Vector):
            return given
        defaults = {"at": self.vector.site, "scale": self.vector.norm}
        return defaults | given | {"vector": self.vector.values}


@dataclass(frozen=True, eq=False)
class Reply:
    """For each captured site, `activations` is [tokens, loops, width] and `positions` [tokens]."""

    text: str
    cut_off: bool
    ids: Array = field(repr=False)
    prompt_ids: Array = field(repr=False)
    activations: dict[str, Array] = field(repr=False)
    positions: dict[str, Array] = field(repr=False)

    @classmethod
    def _of(cls, arrays: dict[str, Array]) -> Self:
        sites = [name for name in arrays if f"{name}/positions" in arrays]
        return cls(
            text=arrays["text"].tobytes().decode(),
            cut_off=bool(arrays["cut_off"]),
            ids=arrays["ids"],
            prompt_ids=arrays["prompt_ids"],
            activations={site: arrays[site] for site in sites},
            positions={site: arrays[f"{site}/positions"] for site in sites},
        )


class Options(TypedDict, total=False):
    """As on the command line, except that `positions` only says where to capture."""

    steer: Steer | Sequence[Steer]
    positions: str
    loops: int
    replay_step: float
    raw: bool
    system: str
    thinking: Literal["auto", "on", "off"]
    prefill: str


class GenerateOptions(Options, total=False):
    capture: str | Sequence[str]
    max_tokens: int
    temperature: float
    top_p: float
    seed: int
    exit_threshold: float


class Engine:
    """A model behind a server: one that it starts, or the one that printed `url`.

    `options` are those of `looplens serve`, such as `replay="12..18"`, `loops` and `device`.
    The viewer at `url` has the playground, and shows `runs`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        runs: Iterable[str | os.PathLike[str]] = (),
        **options: object,
    ) -> None:
        self._server = None
        if model is not None and url is None:
            is_folder = os.path.exists(model) or not isinstance(model, str)
            model = os.path.abspath(model) if is_folder else model
            self._server = Server(*runs, model=model, **options)
            url = self._server.url
        elif url is None or model is not None or runs or options:
            raise TypeError("give either a model and its options, or only a url")
        self.url, self._client = url, Client(url)
        served = json.loads(self._client.call("model", [None])[0])
        if served is None:
            raise LooplensError("this server has no model: start it with --model")
        self.model: str = served["id"]
        self.geometry: dict[str, Any] = served["geometry"]

    # A string is also a sequence of strings, and takes the first of each pair of overloads.
    @overload
    def generate(self, prompts: str, **options: Unpack[GenerateOptions]) -> Reply: ...  # type: ignore[overload-overlap]
    @overload
    def generate(
        self, prompts: Iterable[str], **options: Unpack[GenerateOptions]
    ) -> list[Reply]: ...
    def generate(
        self, prompts: str | Iterable[str], **options: Unpack[GenerateOptions]
    ) -> Reply | list[Reply]:
        """A reply to a prompt, or to each of several, which share batches. Greedy by default."""
        _check(options, GenerateOptions)
        sampling = _pick(options, "max_tokens", "temperature", "top_p", "seed", "exit_threshold")
        replies = self._replies(prompts, options, sampling)
        return replies[0] if isinstance(prompts, str) else replies

    @overload
    def capture(  # type: ignore[overload-overlap]
        self, prompts: str, sites: str | Sequence[str], **options: Unpack[Options]
    ) -> dict[str, Array]: ...
    @overload
    def capture(
        self, prompts: Iterable[str], sites: str | Sequence[str], **options: Unpack[Options]
    ) -> list[dict[str, Array]]: ...
    def capture(
        self, prompts: str | Iterable[str], sites: str | Sequence[str], **options: Unpack[Options]
    ) -> dict[str, Array] | list[dict[str, Array]]:
        """[tokens, loops, width] by site, for a prompt or for each of several."""
        _check(options, Options)
        replies = self._replies(prompts, {**options, "capture": sites}, None)
        captured = [reply.activations for reply in replies]
        return captured[0] if isinstance(prompts, str) else captured

    def request(self, body: Mapping[str, Any]) -> dict[str, Array]:
        """The arrays that answer any body of `POST /api/arrays`. It may hold NumPy arrays."""
        return self.requests([body])[0]

    def requests(self, bodies: Iterable[Mapping[str, Any]]) -> list[dict[str, Array]]:
        """Like `request`, for several that share batches."""
        answers = self._client.call("arrays", [dict(body) for body in bodies])
        return [dict(np.load(io.BytesIO(answer))) for answer in answers]

    def close(self) -> None:
        """Stops the server, if this engine started it."""
        if self._server:
            self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _replies(
        self,
        prompts: str | Iterable[str],
        options: Mapping[str, Any],
        sampling: dict[str, Any] | None,
    ) -> list[Reply]:
        alike = _pick(options, "positions") | {
            "chat": _pick(options, "raw", "system", "thinking", "prefill"),
            "capture": _listed(options.get("capture"), str),
            "steer": [steer._body() for steer in _listed(options.get("steer"), Steer)],
        }

        def body(unit: int, prompt: str) -> dict[str, Any]:
            request = _pick(options, "loops", "replay_step")
            if sampling is not None:
                # As on the command line, a prompt's place in the list picks its sampling noise.
                request["sampling"] = sampling | {"unit": unit}
            return alike | {"prompt": prompt, "request": request}

        bodies = [body(unit, prompt) for unit, prompt in enumerate(_listed(prompts, str))]
        return [Reply._of(arrays) for arrays in self.requests(bodies)]


def _check(options: Mapping[str, Any], known: type) -> None:
    if unknown := [name for name in options if name not in known.__annotations__]:
        raise TypeError(f"`{unknown[0]}` is not one of {', '.join(known.__annotations__)}")


def _pick(options: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if options.get(name) is not None}


def _listed(given: Any, one: type) -> list[Any]:
    return [] if given is None else [given] if isinstance(given, one) else list(given)
