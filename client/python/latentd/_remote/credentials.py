"""From `storage_options`, the environment and AWS profiles to obstore's arguments."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from latentd._errors import AccessError, InvalidError, UsageError

# s3fs's names, which users of pandas and datasets know.
_S3_ALIASES = {
    "key": "access_key_id",
    "secret": "secret_access_key",
    "anon": "skip_signature",
    "endpoint_url": "endpoint",
    "region_name": "region",
    "token": "session_token",
}
_PUBLIC = re.compile(
    r"(aws_|google_|azure_|azure_storage_)?(endpoint(_url)?(_s3)?|(default_)?region(_name)?|profile"
    r"|account_name|skip_signature|anon|allow_http|request_payer|virtual_hosted_style_request)",
    re.IGNORECASE,
)
_SECRET = re.compile("key|secret|token|sas|password|proxy_url", re.IGNORECASE)
_ENVIRONMENT = ("AWS_", "GOOGLE_", "AZURE_", "SERVICE_ACCOUNT", "IDENTITY_", "MSI_")


def plain(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """A copy that can be sent to another process."""
    try:
        return dict(json.loads(json.dumps(dict(options or {}), default=os.fspath)))
    except (TypeError, ValueError):
        raise InvalidError(
            "storage_options must be a dict of strings, numbers and booleans, since another "
            "process does the fetching; for credentials that change, use a profile or a role"
        ) from None


def checked(scheme: str, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options under one name each."""
    given = {name.lower(): value for name, value in plain(options).items() if value is not None}
    given |= given.pop("config", {})
    if scheme != "s3":
        return given
    short = {name.removeprefix("aws_"): value for name, value in given.items()}
    return {_S3_ALIASES.get(name, name): value for name, value in short.items()}


def public(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those options that are known to hold no secret."""
    return {
        name: value
        for name, value in options.items()
        if _PUBLIC.fullmatch(name) and not re.search("[@?]", str(value))
    }


def environment() -> dict[str, str]:
    """The variables that say where a store is and who we are."""
    return {name: value for name, value in os.environ.items() if name.startswith(_ENVIRONMENT)}


def redacted(text: str, options: Mapping[str, Any]) -> str:
    known = [*options.items(), *options.get("client_options", {}).items(), *environment().items()]
    for name, value in known:
        if _SECRET.search(name) and isinstance(value, str) and len(value) >= 6:
            text = text.replace(value, "***")
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def arguments(scheme: str, options: Mapping[str, Any]) -> dict[str, Any]:
    config = dict(options)
    client = dict(config.pop("client_options", {}))
    result: dict[str, Any] = {"config": config, "client_options": client}
    if scheme == "s3":
        result |= _from_profile(config)
        if "AWS_SESSION_TOKEN" in os.environ and {"access_key_id", "secret_access_key"} <= set(
            config
        ):
            # obstore would send the environment's token with these keys.
            keys = {name: config[name] for name in ("access_key_id", "secret_access_key")}
            keys |= {"token": config.get("session_token"), "expires_at": None}
            result["credential_provider"] = lambda: keys
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            client.setdefault("root_certificate", Path(bundle).read_bytes())
        for variable in ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
            if variable in os.environ:
                config.setdefault("endpoint", os.environ[variable])
        if "AWS_ENDPOINT_URL_S3" in os.environ:
            config["aws_endpoint_url_s3"] = config["endpoint"]
    if "allow_http" in config:
        client["allow_http"] = config.pop("allow_http")
    places = [*config.items(), *environment().items()]
    if any("endpoint" in name.lower() and str(url).startswith("http://") for name, url in places):
        client.setdefault("allow_http", True)
    return result


def _from_profile(config: dict[str, Any]) -> dict[str, Any]:
    """obstore knows the environment and a machine's role, but not the files in ~/.aws."""
    profile = config.pop("profile", None)
    if "access_key_id" in config or config.get("skip_signature"):
        return {}
    files = (
        os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"),
        os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    )
    named = profile or os.environ.get("AWS_PROFILE")
    if not named and not any(os.path.isfile(os.path.expanduser(file)) for file in files):
        return {}
    try:
        import botocore.session  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        if not profile and "AWS_ACCESS_KEY_ID" in os.environ:
            return {}
        raise UsageError("AWS profiles need botocore: pip install 'latentd[remote]'") from None
    session = botocore.session.Session(profile=profile)
    settings = session.get_scoped_config()
    if "region" in settings and not {"AWS_REGION", "AWS_DEFAULT_REGION"} & set(os.environ):
        config.setdefault("region", settings["region"])
    services = session.full_config.get("services", {}).get(settings.get("services"), {})
    endpoint = services.get("s3", {}).get("endpoint_url", settings.get("endpoint_url"))
    if endpoint and not any(name.startswith("AWS_ENDPOINT") for name in os.environ):
        config.setdefault("endpoint", endpoint)
    if (found := session.get_credentials()) is None:
        raise AccessError(f"the AWS profile {named or 'default'!r} has no credentials")

    def provide() -> dict[str, Any]:
        # botocore renews credentials ten minutes before their end, and obstore asks five before.
        current = found.get_frozen_credentials()
        return {
            "access_key_id": current.access_key,
            "secret_access_key": current.secret_key,
            "token": current.token,
            "expires_at": datetime.now(timezone.utc) + timedelta(minutes=9),
        }

    provide()
    return {"credential_provider": provide}
