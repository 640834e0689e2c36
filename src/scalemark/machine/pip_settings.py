"""pip's mirror settings, translated for uv, which reads none of them."""

from __future__ import annotations

import configparser
import os
from contextlib import suppress
from pathlib import Path

# pip's option, then the variables that set the same for uv. The first one is written.
UV_NAMES = {
    "index-url": ("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
    "trusted-host": ("UV_INSECURE_HOST",),
    "cert": ("SSL_CERT_FILE",),
    "proxy": ("ALL_PROXY", "HTTPS_PROXY", "https_proxy"),
}


def uv_variables() -> dict[str, str]:
    """Variables, not flags: a mirror's address can hold a password, and `ps` shows flags."""
    settings = _settings()
    return {
        names[0]: " ".join(settings[option].split())
        for option, names in UV_NAMES.items()
        if settings.get(option) and not any(os.environ.get(name) for name in names)
    }


def _settings() -> dict[str, str]:
    parser = configparser.RawConfigParser(strict=False)
    for path in _files():
        with suppress(configparser.Error, UnicodeError):
            parser.read(path)
    settings = {
        key.replace("_", "-"): value
        for section in ("global", "install")
        if parser.has_section(section)
        for key, value in parser.items(section)
    }
    for option in UV_NAMES:
        if value := os.environ.get("PIP_" + option.upper().replace("-", "_")):
            settings[option] = value
    return settings


def _files() -> list[Path]:
    """pip's configuration files, the strongest last."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    user = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return [
        *(Path(folder, "pip/pip.conf") for folder in system),
        Path("/etc/pip.conf"),
        Path.home() / ".pip/pip.conf",
        Path(user, "pip/pip.conf"),
        *([Path(named)] if named else []),
    ]
