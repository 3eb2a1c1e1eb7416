"""Archives at URLs: which a pattern names, and whether each is copied to the spool or read by ranges."""

import gc
from collections.abc import Sequence
from multiprocessing.pool import ThreadPool
from typing import Any

from logitcache import console
from logitcache.data import patterns
from logitcache.data.at_urls import ranged, spooled
from logitcache.data.sources.tar import ENDINGS
from logitcache.errors import ConfigError, counted, some
from logitcache.remote import client, spool
from logitcache.remote.url import Url

DATA_SHARE = 0.75  # of the spool; the rest is for the cache's shards
FILES_AT_ONCE = 8
_ARCHIVES = (*ENDINGS, ".zip", ".parquet", ".arrow", ".npz")


def is_archive(url: Url) -> bool:
    return url.name.lower().endswith(_ARCHIVES)


def expand(pattern: Url) -> list[Url]:
    """The URLs that a brace pattern names, each with its `info`. In a list, each may have a signature of its own."""
    if pattern.path.count("{") > pattern.path.count("}") and not pattern.query:
        raise ConfigError(
            f"{pattern} is only the start of a list of URLs. Signatures are never stored, so give all of it again."
        )
    texts = patterns.expand(pattern.with_secrets()) if "{" in pattern.host + pattern.path else []
    try:
        urls = [url for url in map(Url.parse, texts) if url] or [pattern]
    except ValueError as error:
        raise ConfigError(f"Cannot use {pattern}. {error}.") from None
    if len(hosts := sorted({url.parts[0] for url in urls})) > 1:
        raise ConfigError(f"The files of a pattern must lie on one server or in one bucket, unlike {some(hosts)}.")
    return examined(urls)


def examined(urls: Sequence[Url]) -> list[Url]:
    asked = [None if url.info else client.stat(url) for url in urls]
    found = []
    try:
        for url, answer in zip(urls, asked):
            found.append(url.with_info(answer.result()) if answer else url)
    except FileNotFoundError:
        hint = " If that is a folder, its server gives no listing: name a list of the images, or their archives."
        raise ConfigError(f"There is no data at {url}.{hint if url.is_web and not url.suffix else ''}") from None
    finally:
        for answer in filter(None, asked):
            answer.cancel()
    return found


def common_folder(urls: Sequence[Url]) -> Url:
    folder = urls[0].parent
    while not all(url.is_relative_to(folder) for url in urls):
        folder = folder.parent
    return folder


def open_archives(urls: Sequence[Url], needed: Sequence[Url], facts: list[str]) -> dict[Url, Any]:
    """They are copied to the spool if they all fit. A part of them would be evicted again before its next use.

    Those that are `needed` are fetched or catalogued now, several at a time.
    """
    urls = examined([url for url in urls if is_archive(url)])
    if not urls:
        return {}
    for url in urls:
        if url.stat().is_folder:
            raise ConfigError(f"{url} is a folder or a web page, not an archive. Give the URL of the file itself.")
    if _room(urls) > DATA_SHARE * spool.bound() >= sum(map(spooled.room_for, urls)):
        gc.collect()  # an earlier command's archives are no longer in use
    whole = urls
    if _room(urls) > DATA_SHARE * spool.bound():
        whole = [url for url in urls if not ranged.can_read(url)]
        if whole and (room := _room(whole)) > DATA_SHARE * spool.bound():
            raise _refusal(whole, room)
    kept = set(whole)
    sources: dict[Url, Any] = {url: spooled.Spooled(url) if url in kept else ranged.open_source(url) for url in urls}
    if far := [url for url in urls if url not in kept]:
        size = console.size_text(sum(url.stat().size or 0 for url in far))
        facts.append(f"{size} in {counted(len(far), 'archive')} do not fit the spool, so they are read by ranges.")
    if waiting := [url for url in needed if url in sources and not sources[url].is_prepared]:
        size = console.size_text(sum(url.stat().size or 0 for url in waiting))
        doing = "Listing" if kept.isdisjoint(waiting) else "Fetching"
        console.say(f"{doing} {counted(len(waiting), 'archive')} of {size}. The result is kept in {spool.folder()}.")
        with ThreadPool(FILES_AT_ONCE) as threads:  # whose threads do not hold up an interrupted command
            list(threads.imap_unordered(lambda url: sources[url].prepare(), waiting))
    return sources


def _room(urls: Sequence[Url]) -> int:
    """With that of the archives which this process is already using, such as the validation data."""
    return sum(map(spooled.room_for, urls)) + spooled.room_in_use(without=urls)


def _refusal(urls: Sequence[Url], room: int) -> ConfigError:
    if any(url.stat().has_ranges for url in urls):
        why = "only plain tar and zip files can be read by ranges"
    else:
        why = "the server does not answer range requests"
    names = some([str(url) for url in urls], 2)
    return spool.too_small(f"{names} must be fetched whole, since {why}.", room / DATA_SHARE)
