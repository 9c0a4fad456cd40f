"""Signature Version 4 with the AWS credential chain, for Bedrock without an API key."""

import asyncio
import re
from functools import cache
from typing import Any
from urllib.parse import urlsplit

from toh_cli.core.errors import TohError
from toh_cli.core.secrets import Redactor
from toh_cli.providers.provider import DEFAULT_AWS_REGION

_OR_A_KEY = "or set AWS_BEARER_TOKEN_BEDROCK to a Bedrock API key."


async def signature_headers(redactor: Redactor, method: str, url: str, body: bytes = b"") -> dict[str, str]:
    # The chain can read files, run a credential process and ask a token service.
    return await asyncio.to_thread(_sign, redactor, method, url, body)


def _sign(redactor: Redactor, method: str, url: str, body: bytes) -> dict[str, str]:
    try:
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError as error:
        hint = f"Install toh with its `aws` extra, as `toh-cli[aws]`, {_OR_A_KEY}"
        raise TohError("MISSING_CREDENTIAL", "Signing with AWS credentials needs botocore.", hint) from error
    hint = f"Run `aws configure` or `aws sso login`, {_OR_A_KEY}"
    in_host = re.search(r"\.([a-z]{2}(?:-[a-z]+)+-\d+)\.", urlsplit(url).netloc)
    try:
        found = _session().get_credentials()
        credentials = found and found.get_frozen_credentials()
        region = in_host[1] if in_host else _session().get_config_variable("region") or DEFAULT_AWS_REGION
    except (BotoCoreError, ClientError) as error:
        raise TohError("INVALID_CREDENTIAL", f"The AWS credentials cannot be used: {error}", hint) from error
    if not credentials:
        raise TohError("MISSING_CREDENTIAL", "No AWS credentials were found.", hint)
    redactor.add(credentials.secret_key, credentials.token)
    request = AWSRequest(method, url, data=body)
    service = "bedrock-mantle" if "bedrock-mantle." in urlsplit(url).netloc else "bedrock"
    SigV4Auth(credentials, service, region).add_auth(request)
    return {name.lower(): value for name, value in request.headers.items()}


@cache
def _session() -> Any:
    """One shared session, which caches temporary credentials until they expire."""
    from botocore.session import Session

    return Session(session_vars={"region": ("region", ["AWS_REGION", "AWS_DEFAULT_REGION"], None, None)})
