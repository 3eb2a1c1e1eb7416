"""What a cache is: written once, and the same for every job that adds to the cache."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from logitcache import files
from logitcache.cache.codec import MAX_CHUNK_BYTES, Column, record_bytes
from logitcache.config.clips import ClipInput
from logitcache.config.fields import Count, Fraction, Seed, Size, Stored, is_since_format_2, since_format_2
from logitcache.config.prompts import Prompts
from logitcache.config.recipe import Recipe
from logitcache.errors import CacheError, ConfigError
from logitcache.remote.url import Location

FORMAT = 3  # the newest of `save`; a cache gets the lowest that can hold it
RECORDED_FORMAT = 4  # that of `record`
NAME = "manifest.msgpack"
MAX_CLASSES = 1 << 20
MAX_MANIFEST_BYTES = 1 << 27
CHUNK_ROWS = 4096
SHARD_ROWS = 65536
SHARD_BYTES = 1 << 25

Fields = TypeVar("Fields", bound=BaseModel)


class TeacherInfo(Stored):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    weights: str  # a checksum
    size: Size
    mean: tuple[float, ...]
    std: tuple[float, ...]
    projection: list[int] | None  # for each output, the cache's class or -1; None if they are the same
    response: list[float]  # its first outputs for a built-in picture: the same weights can sit in other code
    prompts: Prompts | None = since_format_2(None)  # of a zero-shot teacher
    head: bytes = since_format_2(b"")  # what the prompts gave: float32 [classes, features + 1], the biases last
    clip: ClipInput | None = since_format_2(None)  # how it takes sound or video


class Manifest(Stored):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: int = 1
    id: str = ""  # a checksum of the identity; each shard holds it
    samples: str  # the digest of the first sample list
    seed: Seed
    topk: Annotated[int, Field(ge=0)]  # 0 for a headless teacher
    recipe: Recipe
    val_fraction: Fraction
    teachers: Annotated[list[TeacherInfo], Field(min_length=1)]
    classes: Annotated[list[str], Field(max_length=MAX_CLASSES)]
    class_source: str  # "data" or "teacher"
    aliases: dict[str, int]  # the data's canonical class names: places in `classes`
    absent: list[int]  # classes that no teacher knows
    columns: list[Column]
    chunk_rows: Count
    shard_rows: Count
    head: str | None  # the checksum of head.bin
    precision: str
    versions: dict[str, str]
    probes: bytes
    pixel_range: tuple[float, float] | None = since_format_2(None)  # black and white in deep images
    task: Literal["single", "multilabel"] = since_format_2("single")
    other: str | None = since_format_2(None)  # the catch-all class

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        places = [*self.aliases.values(), *self.absent]
        if any(not 0 <= place < len(self.classes) for place in places) or self.topk > len(self.classes):
            raise ValueError("it refers to classes that it does not have")
        if self.absent and any(t.projection is None or set(t.projection) & set(self.absent) for t in self.teachers):
            raise ValueError("it calls a class absent that a teacher has")
        if self.chunk_rows * record_bytes(self.columns) > MAX_CHUNK_BYTES:
            raise ValueError(f"its chunks are larger than the limit of {MAX_CHUNK_BYTES:,} bytes")
        if self.chunk_rows % 8 or self.shard_rows % self.chunk_rows or self.shard_rows > 1 << 20:
            raise ValueError("its grid of shards is impossible")
        return self

    @classmethod
    def new(cls, least_format: int = 1, **fields: Any) -> Self:
        """`least_format` is what its sample list needs."""
        width = record_bytes(fields["columns"])
        chunk_rows = max(8, min(CHUNK_ROWS, SHARD_BYTES // width // 8 * 8))
        shard_rows = max(1, min(SHARD_ROWS, SHARD_BYTES // width) // chunk_rows) * chunk_rows
        draft = cls(**fields, chunk_rows=chunk_rows, shard_rows=shard_rows)
        lowest = 3 if draft.recipe.clip_decoding > 1 or draft.other else 2 if _uses_additions(draft) else 1
        draft = draft.model_copy(update={"format": max(lowest, least_format)})
        identity = draft.model_dump(
            exclude={"teachers": {"__all__": {"name", "response", "head"}}}
            | dict.fromkeys(("val_fraction", "aliases", "head", "precision", "versions", "probes"), True)
        )
        return draft.model_copy(update={"id": files.checksum(files.pack(identity))})

    @property
    def size(self) -> tuple[int, int]:
        """That of the first teacher that takes pictures. Videos that every teacher only hears are cropped square."""
        unseen = (224, 224) if self.recipe.modality == "video" else self.teachers[0].size
        return next((info.size for info in self.teachers if not (info.clip and info.clip.sample_rate)), unseen)

    @property
    def frames(self) -> int | None:
        """How many of a video's clip the first teacher that sees was given."""
        return next((info.clip.frames for info in self.teachers if info.clip and info.clip.frames), None)

    @property
    def multi_label(self) -> bool:
        return self.task == "multilabel"

    @property
    def embeddings(self) -> str | None:
        """The format that they are stored in."""
        return next(("int8" if c.dtype == "int8" else "fp16" for c in self.columns if c.name == "embedding"), None)

    @property
    def embedding_size(self) -> int:
        return next((column.width for column in self.columns if column.name == "embedding"), 0)

    def write(self, folder: Location) -> None:
        """Does nothing if another writer was first."""
        files.write_atomic(folder / NAME, files.seal(self.model_dump()), overwrite=False)

    @classmethod
    def read(cls, folder: Location) -> Self:
        fields = fields_in(folder)
        if is_recording(fields):
            raise ConfigError(
                f"{folder} is from `logitcache.record`, and this needs a cache from `logitcache save`. "
                "Read it with `logitcache.Replay`."
            )
        return validated(cls, fields, folder)


def is_recording(fields: dict[str, Any]) -> bool:
    return fields.get("format") == RECORDED_FORMAT


def fields_in(folder: Location) -> dict[str, Any]:
    """Those of any cache's manifest."""
    path = folder / NAME
    if not path.is_file():
        if any((folder / part).is_dir() for part in ("shards", "samples")):
            raise CacheError(f"{path} is missing. Restore it, or run the original `save` command.", "manifest")
        raise ConfigError(f"There is no cache at {folder}. Make one with `logitcache save`, or pass --cache.")
    try:
        if files.size_of(path) > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_MANIFEST_BYTES:,} bytes")
        fields = files.unseal(path.read_bytes())
    except ValueError as error:
        raise damaged(folder, error) from error
    if isinstance(version := fields.get("format"), int) and version > RECORDED_FORMAT:
        raise CacheError(
            f"{path} has format {version}, and this logitcache reads up to {RECORDED_FORMAT}. Upgrade logitcache.",
            "newer_format",
        )
    return fields


def validated(kind: type[Fields], fields: dict[str, Any], folder: Location) -> Fields:
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        reason = f"{'.'.join(map(str, first['loc']))} {first['msg'].removeprefix('Value error, ')}".strip()
        raise damaged(folder, reason) from error
    except (ValueError, ConfigError) as error:
        raise damaged(folder, error) from error


def _uses_additions(value: Any) -> bool:
    """Whether a field declared with `since_format_2`, at any depth, has left its default."""
    if isinstance(value, list):
        return bool(value) and isinstance(value[0], BaseModel) and any(map(_uses_additions, value))
    if not isinstance(value, BaseModel):
        return False
    for key, each in value:
        field = type(value).model_fields[key]
        assert isinstance(value, Stored) or not is_since_format_2(field), f"{type(value).__name__} must be Stored"
        if each != field.default if is_since_format_2(field) else _uses_additions(each):
            return True
    return False


def damaged(folder: Location, reason: object) -> CacheError:
    remedy = "Restore it from a copy, or run `logitcache check --repair` and then the original `save` command."
    return CacheError(f"{folder / NAME} is damaged: {reason}. {remedy}", "manifest")
