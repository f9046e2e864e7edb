"""Schemathesis makes requests from /openapi.json. None may get a 5xx, and each answer must be as documented."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from rig.gateway import serve

EXAMPLES = 30
CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]


@schemathesis.serializer("application/gzip", "application/x-gzip", "application/x-tar")
def as_bytes(_, value):
    return getattr(value, "data", None) or str(value).encode(errors="replace")


class Things:
    """Real things for the paths to name, since made-up ids only ever get a 404. What a call ends is made again."""

    def __init__(self, gateway):
        self.gateway = gateway
        self.values = {}

    def renew(self):
        call = self.gateway.call
        for sandbox in self.gateway.api("GET", "?all=true")["sandboxes"]:
            if sandbox["id"] != self.values.get("id") or sandbox["state"] != "running":
                call("DELETE", f"/v1/sandboxes/{sandbox['id']}")
        if not self.gateway.api("GET", "?state=running")["sandboxes"]:
            preview = self.gateway.create(ports=[80])
            self.values.update(id=preview.id, name=preview.id, link=preview.act("preview-link")["id"])
            self.values["job"] = preview.act("exec", cmd="echo text")["job_id"]
        sandbox = f"/v1/sandboxes/{self.values['id']}"
        snapshots = call("GET", "/v1/sandbox-snapshots?status=ready")["snapshots"]
        self.values["snapshot"] = (snapshots or [call("POST", f"{sandbox}/snapshots?wait=true")])[0]["id"]
        projects = call("GET", "/v1/projects")["projects"]
        self.values["project"] = (projects or [call("POST", "/v1/projects", {"name": "project"})])[0]["id"]

    def put_into(self, case):
        case.path_parameters = {name: self.values.get(name, made_up) for name, made_up in case.path_parameters.items()}
        if case.path == "/v1/events":
            case.query = {**case.query, "follow": "false"}
        # No registry can be reached from here, and 503 is the right answer to that.
        if isinstance(case.body, dict) and isinstance(case.body.get("image"), str) and case.body["image"].isascii():
            case.body["image"] = "rig-sdk"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    # Made-up commands must run in a container only.
    extra = 'backends.docker.image = "rig-sdk"\nlifecycle.stop_grace_secs = 0\nsources.setup_timeout_secs = 5'
    with serve(tmp_path_factory.mktemp("gateway"), settings=extra, on_host=False) as gateway:
        yield gateway


def test_no_request_gets_a_server_error_or_an_undocumented_answer(gateway, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    schema = schemathesis.openapi.from_url(f"{gateway.api_url}/openapi.json")
    things, successes = Things(gateway), set()
    headers = {"Authorization": f"Bearer {gateway.token}"}
    operations = [result.ok() for result in schema.get_all_operations()]
    for operation in operations:
        things.renew()

        @seed(1)
        @settings(
            max_examples=EXAMPLES,
            deadline=None,
            database=None,
            phases=[Phase.generate],
            suppress_health_check=HealthCheck,
        )
        @given(st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode]))
        def attempt(case):
            things.put_into(case)
            response = case.call(headers=headers, timeout=60)
            case.validate_response(response, checks=CHECKS)
            if response.status_code < 300:
                successes.add(case.operation.label)

        attempt()
    print(sorted({operation.label for operation in operations} - successes))
    assert len(successes) > len(operations) * 0.6
