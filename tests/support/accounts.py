"""OpenRouter, OpenAI and GitHub as a sign-in meets them, on the scripted server."""

import asyncio
import base64
import hashlib
import itertools
import json
import time
from functools import cache
from urllib.parse import parse_qsl, urlencode, urlsplit

import httpx
import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

from support.server import Reply, json_reply, refusal
from support.streams import STREAMS
from toh_cli.config.credentials import credentials_file
from toh_cli.config.settings import load_settings
from toh_cli.manage.login import provider_for_sign_in, sign_in

ISSUED_ID = "oaiapp_test"
TOKEN_PATHS = ("/api/accounts/oauth/token", "/login/oauth/access_token", "/api/v1/auth/keys")
_WIRES = {"responses": "responses", "messages": "anthropic_messages", "completions": "chat_completions"}

PLAN_MODELS = [
    {
        "slug": "gpt-6.1-sol",
        "display_name": "Sol",
        "visibility": "list",
        "context_window": 272000,
        "input_modalities": ["text", "image"],
        "supported_reasoning_levels": [{"effort": level} for level in ("low", "high", "ultra")],
    },
    {"slug": "gpt-next", "display_name": "Next", "visibility": "list", "input_modalities": ["text", "image"]},
    {"slug": "gpt-internal", "visibility": "hide"},
]
COPILOT_MODELS = [
    {"id": "claude-sonnet-5.5", "supported_endpoints": ["/chat/completions", "/v1/messages"]},
    {"id": "claude-haiku-4.5", "supported_endpoints": ["/chat/completions"]},
    {
        "id": "brand-new",
        "supported_endpoints": ["/responses"],
        "capabilities": {
            "limits": {"max_context_window_tokens": 400000, "max_prompt_tokens": 128000},
            "supports": {"vision": True},
        },
    },
    {"id": "gpt-5.5", "policy": {"state": "disabled"}},
    {"id": "text-embedding-3-small", "model_picker_enabled": False},
]


@cache
def signing_key(name):
    private = rsa.generate_private_key(65537, 2048)
    return jwt.PyJWK(jwt.algorithms.RSAAlgorithm.to_jwk(private, as_dict=True))


def query_of(url):
    return dict(parse_qsl(urlsplit(url).query))


def form_of(request):
    return request.json if request.body.startswith(b"{") else dict(parse_qsl(request.body.decode()))


def oauth_error(name, status=400, headers=None):
    return json_reply({"error": name, "error_description": "the server's own words"}, status, headers)


class Vendor:
    """It checks PKCE, and each code and refresh token works once.

    `token_replies` and `model_replies` are sent first, in place of its own. None stands for its own.
    """

    def __init__(self, server):
        self.server, self.url = server, server.url
        server.respond = self._respond
        self.token_replies, self.model_replies = [], []
        self.answer, self.claims, self.tokens = {}, {}, {}  # Changes to what it sends.
        self.signer, self.delay = "published", 0
        self.access = self.refresh = self.asked = None
        self._serial = itertools.count(1)

    def configure(self, home, more=""):
        (home / "config.toml").write_text(
            f'[providers.openrouter]\nbase_url = "{self.url}/api/v1"\noauth_url = "{self.url}"\n'
            f'[providers.github-copilot]\nbase_url = "{self.url}/copilot"\noauth_url = "{self.url}"\n'
            'oauth_client_id = "Ov23own"\n'
            f'[providers.chatgpt]\nbase_url = "{self.url}/v1"\noauth_url = "{self.url}"\n'
            f"retry = {{ initial_delay = 0.001 }}\n{more}"
        )
        return self

    def sent_to(self, *endings):
        return [request for request in self.server.received if urlsplit(request.path).path.endswith(endings)]

    @property
    def refreshes(self):
        forms = map(form_of, self.sent_to(*TOKEN_PATHS))
        return [form for form in forms if form.get("grant_type") == "refresh_token"]

    def return_address(self, url):
        """Where the page at `url` sends the browser, once the user has agreed."""
        self.asked = asked = query_of(url)
        answer = {"code": "code-0123456789"}
        if "state" in asked:
            answer |= {"state": asked["state"], "client_id": ISSUED_ID}
        answer = {key: value for key, value in (answer | self.answer).items() if value}
        return f"{asked.get('redirect_uri') or asked['callback_url']}?{urlencode(answer)}"

    def _respond(self, request):
        path = urlsplit(request.path).path
        if path in TOKEN_PATHS:
            return (self.token_replies and self.token_replies.pop(0)) or self._issue(form_of(request))
        if path.endswith("authorize") or path == "/auth":
            return Reply([], 302, {"location": self.return_address(request.path)})
        if path == "/.well-known/jwks.json":
            key = signing_key("published").key.public_key()
            public = jwt.algorithms.RSAAlgorithm.to_jwk(key, as_dict=True)
            return json_reply({"keys": [public | {"kid": "k1", "alg": "RS256", "use": "sig"}]})
        if path == "/login/device/code":
            codes = {"device_code": "device-0123456789", "user_code": "WDJB-MJHT", "interval": 0.001}
            return json_reply(codes | {"verification_uri": f"{self.url}/login/device", "expires_in": 900})
        if path.endswith("/revoke"):
            self.access = self.refresh = None
            return Reply([])
        if request.headers["authorization"] != f"Bearer {self.access}":
            return json_reply({"error": {"code": "subscription_sharing_invalid_user"}}, 401)
        if path == "/api/v3/user":
            return json_reply({"login": "octo"})
        if path.endswith("/models"):
            return json_reply({"data": COPILOT_MODELS} if "copilot" in path else {"models": PLAN_MODELS})
        if self.model_replies:
            return self.model_replies.pop(0)
        wire = _WIRES.get(path.rpartition("/")[2])
        return STREAMS[wire]("hello") if wire else refusal(404, "no such path")

    def _issue(self, form):
        if "refresh_token" in form:
            if form["refresh_token"] != self.refresh:
                return oauth_error("refresh_token_reused")
        elif "device_code" in form:
            if form["grant_type"] != "urn:ietf:params:oauth:grant-type:device_code":
                return oauth_error("unsupported_grant_type")
        else:
            digest = hashlib.sha256(form["code_verifier"].encode()).digest()
            if base64.urlsafe_b64encode(digest).rstrip(b"=").decode() != self.asked["code_challenge"]:
                return oauth_error("invalid_grant")
        serial = next(self._serial)
        self.access, self.refresh = f"access-token-{serial:04}", f"refresh-token-{serial:04}"
        if "grant_type" not in form:
            return json_reply({"key": self.access, "user_id": "user_42"})
        tokens = {"access_token": self.access, "refresh_token": self.refresh, "expires_in": 3600}
        if form["grant_type"] == "authorization_code":
            tokens |= {"id_token": self._id_token(form["client_id"]), "scope": self.asked["scope"]}
        reply = json_reply({key: value for key, value in (tokens | self.tokens).items() if value is not None})
        reply.parts.insert(0, self.delay)
        return reply

    def _id_token(self, client_id):
        claims = {"iss": self.url, "aud": client_id, "sub": "user-1", "email": "me@example.com"}
        claims |= {"exp": int(time.time()) + 3600, "nonce": self.asked["nonce"]}
        return jwt.encode(claims | self.claims, signing_key(self.signer), "RS256", {"kid": "k1"})


async def approve(url):
    """Be the browser of a user who agrees."""
    async with httpx.AsyncClient(trust_env=False, follow_redirects=True, verify=False) as browser:
        return await browser.get(url)


async def signed_in(client, provider="chatgpt", act=lambda invitation: approve(invitation.url)):
    """The notes of a sign-in in which the user does `act`."""
    acts = []
    try:
        row = provider_for_sign_in(load_settings(), provider)
        return await sign_in(
            client, row, lambda invitation: acts.append(asyncio.ensure_future(act(invitation)))
        )
    finally:
        await asyncio.gather(*acts)


def expire(provider="chatgpt"):
    """As if an hour had passed."""
    store = json.loads(credentials_file().read_text())
    store["entries"][provider]["grant"]["renew_at"] = 1.0
    credentials_file().write_text(json.dumps(store))
