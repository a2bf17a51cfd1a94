"""stageline serve"""

import contextlib
import logging
import os
import secrets
import signal
from collections.abc import Iterator
from typing import Annotated, Literal

import typer

from coordinator.settings import Settings
from stageline.cli.loading import open_coordinator
from stageline.cli.options import Model, with_flags
from stageline.cli.systemd import Systemd, show_server_unit
from stageline.server.keys import read_api_key
from stageline.terminal import note
from stages.errors import StagelineError


@with_flags()
def serve(
    model: Model,
    *,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(
            help="A key that clients need. Repeat it for more. Default: $STAGELINE_API_KEY."
        ),
    ] = None,
    no_api_key: Annotated[
        bool, typer.Option("--no-api-key", help="Need no key, even from other machines.")
    ] = False,
    cors_origin: Annotated[
        list[str] | None, typer.Option(help="A site whose pages may call the server, or *.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(help="A further name by which a server with no key goes.")
    ] = None,
    tls_cert: Annotated[
        str | None, typer.Option(metavar="FILE", help="Serve HTTPS with this certificate chain.")
    ] = None,
    tls_key: Annotated[
        str | None, typer.Option(metavar="FILE", help="The certificate's private key.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The model's name in replies.")] = None,
    replicas: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Run so many pipelines, on Ray Serve."),
    ] = None,
    max_queue: Annotated[
        int, typer.Option(min=0, help="Replies beyond --max-running that may wait, before a 429.")
    ] = 256,
    drain_s: Annotated[
        int, typer.Option(min=0, help="Seconds that running requests get after SIGTERM.")
    ] = 600,
    trace: Annotated[
        str | None, typer.Option(metavar="FILE", help="Write a Perfetto trace of every Step.")
    ] = None,
    log_requests: Annotated[
        bool, typer.Option("--log-requests", help="Log each request's body, prompts included.")
    ] = False,
    systemd: Systemd = False,
    log_format: Annotated[
        Literal["text", "json"], typer.Option(help="The form of the log's lines.")
    ] = "text",
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        typer.Option(help="From warning up, requests that succeed are not logged."),
    ] = "info",
    settings: Settings,
) -> None:
    """Serve the OpenAI and Anthropic APIs, metrics, and a page that shows the pipeline."""
    from stageline.server.access import Access, is_loopback, read_host, read_origin
    from stageline.server.backend import Backend, LocalBackend
    from stageline.server.listening import Server, Tls, bind
    from stageline.server.service import Options
    from stageline.server.telemetry.log import start_log, start_logger
    from stageline.server.telemetry.trace import open_trace

    if (tls_cert is None) != (tls_key is None):
        raise StagelineError("HTTPS needs both --tls-cert and --tls-key. Give the other too.")
    if replicas and trace is not None:
        raise StagelineError(
            "--trace follows one pipeline, so it cannot go with --replicas. Leave one out; the "
            "page shows the Steps of every replica."
        )
    tls = None
    if tls_cert is not None and tls_key is not None:
        tls = Tls(os.path.expanduser(tls_cert), os.path.expanduser(tls_key))
        tls.check()
    keys = _given_keys(api_key or [], no_api_key)
    origins, hosts = (*map(read_origin, cors_origin or ()),), (*map(read_host, allow_host or ()),)
    if systemd:
        is_local = host == "localhost" or is_loopback(host)
        return show_server_unit(is_local, bool(api_key), no_api_key, drain_s)
    with contextlib.ExitStack() as cleanup:
        start_log(log_level, as_json=log_format == "json")
        if log_format == "json":
            cleanup.enter_context(_logging_failure())
        bound = cleanup.enter_context(bind(host, port))
        is_local = is_loopback(bound.getsockname()[0])
        made_key = None if keys or no_api_key or is_local else secrets.token_hex(24)
        access = Access((made_key,) if made_key else keys, origins, hosts)
        options = Options(name or model, access, max_queue, log_requests)
        backend: Backend
        if replicas:
            from stageline.fleet.launch import Log, open_fleet

            log = Log(log_level, log_format == "json")
            fleet = open_fleet(model, settings, replicas, options.name, drain_s, log)
            backend = cleanup.enter_context(fleet)
        else:
            watcher = None if trace is None else cleanup.enter_context(open_trace(trace))
            llm = cleanup.enter_context(
                open_coordinator(model, settings, says_ready=False, say=start_logger.info)
            )
            if watcher is not None:
                llm.watch_steps(watcher)
            backend = LocalBackend(llm)
        server = Server(backend, options, bound, drain_s, tls)

        def announce() -> None:
            # uvicorn raises the signal again after draining, and here that ends with status 0.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            if made_key:  # no record of the log has a key
                note("Other machines can reach this port, so clients need a key. Set your own")
                note("with --api-key, or none with --no-api-key. Until the server stops, it is:")
                note(f"STAGELINE_API_KEY={made_key}")
            start_logger.info("ready at %s (pid %d)", server.url, os.getpid())

        server.serve_until_stopped(announce)


@contextlib.contextmanager
def _logging_failure() -> Iterator[None]:
    """In place of the plain line that ends any other command."""
    try:
        yield
    except StagelineError as error:
        logging.getLogger("stageline").error("%s", error)
        raise typer.Exit(1) from None


def _given_keys(flags: list[str], wants_none: bool) -> tuple[str, ...]:
    """Either flag wins over the environment."""
    if flags and wants_none:
        raise StagelineError("--api-key and --no-api-key contradict each other. Leave one out.")
    given = [*map(read_api_key, flags)] if flags or wants_none else [read_api_key(None)]
    return tuple(dict.fromkeys(filter(None, given)))
