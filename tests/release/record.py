"""Records what the installed mmserve offers, for the tests in this folder to require from then on.

Run it with the Python of an environment in which the release is installed. It takes a few minutes.
"""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from mmserve import LLM
from release import examples
from release.probe_cli import observe_commands
from release.probe_http import (
    CHAT_TEMPLATE,
    observe_field,
    observe_metrics,
    observe_response,
    probed_server,
)
from release.probe_python import observe_call, observe_names
from release.record_files import record_bench, record_check, record_replicas, record_training
from support.checkpoints import make_checkpoint


def list_internals():
    """Lists the routes, request fields and `LLM` options, which no public interface does.

    This is the only use of the release's internals, and must follow them when they move.
    """
    from mmserve.api import routes, schemas
    from mmserve.api.protocols import chat, completions
    from mmserve.config import EngineOptions

    bodies = (chat.ChatBody, completions.CompletionBody, schemas.TokenizeBody)
    bodies += (schemas.DetokenizeBody,)
    fields = {url: [*body.model_fields] for url, body in zip(examples.BODIES, bodies, strict=True)}
    # These are accepted and have no effect: some with any value, and others with a neutral one.
    no_ops = dict.fromkeys(sorted(schemas.IGNORED), "any")
    no_ops |= {name: neutral[0] for name, neutral in schemas.UNSUPPORTED.items() if neutral}
    options = dataclasses.asdict(EngineOptions(""))
    del options["model"]
    return routes.create_app(mock.Mock()).routes, fields, no_ops, options


def record_responses(server, routes, fields, no_ops):
    requests = dict(examples.REQUESTS)
    for url, body in examples.BODIES.items():
        extra = {name: value for name, value in no_ops.items() if name not in fields[url]}
        requests[f"fields with no effect in {url}"] = examples.post(url, body | extra)
    responses = {
        name: {"request": request, "response": observe_response(server, request)}
        for name, request in requests.items()
    }
    served = [r["request"] for r in responses.values() if r["response"]["status"] == 200]
    for route in routes:
        for method in route.methods - {"HEAD"}:
            if not any(r["method"] == method and route.path_regex.match(r["url"]) for r in served):
                sys.exit(f"examples.py has no request that {method} {route.path} answers")
    return responses


def record_fields(server, fields):
    recorded = {}
    for url, names in fields.items():
        for name in names:
            if not (example := examples.FIELDS.get(f"{url} {name}", examples.FIELDS.get(name))):
                sys.exit(f"examples.py has no value for the field {name}")
            request = {"url": url, "body": examples.BODIES[url], "name": name, "example": example}
            observed = observe_field(server, **request)
            recorded[f"{url} {name}"] = {"request": request, "response": observed}
    return recorded


def record_calls(model):
    with LLM(str(model), chat_template=str(CHAT_TEMPLATE), max_total_tokens=4096) as llm:
        return {
            name: {"request": call, "response": observe_call(llm, call)}
            for name, call in examples.LLM_CALLS.items()
        }


def write_json(file, value, depth):
    """Indents the first `depth` levels, so that each entry below them takes one line."""

    def text(value, level):
        if level == depth or not (isinstance(value, dict) and value):
            return json.dumps(value)
        lines = (f"{' ' * (level + 1)}{json.dumps(k)}: {text(value[k], level + 1)}" for k in value)
        return "{\n" + ",\n".join(lines) + f"\n{' ' * level}}}"

    file.write_text(text(value, 0) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the release, and of the new folder in tests/release/data")
    out = Path(__file__).resolve().with_name("data") / parser.parse_args().name
    if out.exists():
        sys.exit(f"{out} exists, and a release is recorded only once")
    out.mkdir(parents=True)

    routes, fields, no_ops, options = list_internals()
    write_json(out / "commands.json", observe_commands(), depth=3)
    write_json(out / "python_names.json", observe_names(), depth=3)
    write_json(out / "llm_options.json", options, depth=1)
    with tempfile.TemporaryDirectory() as folder:
        model = make_checkpoint("qwen2_vl", Path(folder))
        with probed_server(model) as server:
            write_json(out / "responses.json", record_responses(server, routes, fields, no_ops), 2)
            write_json(out / "metrics.json", observe_metrics(server), depth=1)
            write_json(out / "request_fields.json", record_fields(server, fields), depth=1)
            record_bench(server, out)
        write_json(out / "llm_calls.json", record_calls(model), depth=2)
    record_replicas(out)
    record_check(out)
    record_training(out / "training")


if __name__ == "__main__":
    main()
