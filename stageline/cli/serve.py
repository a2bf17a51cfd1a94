"""stageline serve"""

import contextlib
import ipaddress
import os
import signal
from typing import Annotated

import typer

from coordinator.settings import Settings
from stageline.cli.loading import open_coordinator
from stageline.cli.options import ApiKey, Model, read_api_key, with_flags
from stageline.terminal import note


@with_flags()
def serve(
    model: Model,
    *,
    host: Annotated[str, typer.Option(help="0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: ApiKey = None,
    name: Annotated[str | None, typer.Option(help="The model's name in replies.")] = None,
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
    settings: Settings,
) -> None:
    """Serve the OpenAI and Anthropic APIs, metrics, and a page that shows the pipeline."""
    from stageline.server.listening import Server, bind
    from stageline.server.service import Options
    from stageline.server.trace import open_trace

    options = Options(name or model, read_api_key(api_key), max_queue, log_requests)
    with contextlib.ExitStack() as cleanup:
        bound = cleanup.enter_context(bind(host, port))
        if options.api_key is None and not ipaddress.ip_address(bound.getsockname()[0]).is_loopback:
            note("warning: Anyone who can reach this port can use the model. Set --api-key.")
        watcher = None if trace is None else cleanup.enter_context(open_trace(trace))
        llm = cleanup.enter_context(open_coordinator(model, settings, says_ready=False))
        if watcher is not None:
            llm.watch_steps(watcher)
        server = Server(llm, options, bound, drain_s)

        def announce() -> None:
            # uvicorn raises the signal again after draining, and here that ends with status 0.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            note(f"ready at {server.url} (pid {os.getpid()})")

        server.serve_until_stopped(announce)
