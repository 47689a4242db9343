"""Lists every plugin and device, and why any cannot be used."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from ggplug.backend.discovery import Catalog, Plugin
from ggplug.cli import options
from ggplug.errors import Unavailable
from ggplug.terminal import print_columns


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a JSON list of the plugins")
    options.add_plugin_arguments(parser)


def main(args: Namespace) -> None:
    catalog = options.catalog(args)
    default = catalog.select("auto")[0].name
    plugins = [_describe(catalog, plugin, default) for plugin in catalog.plugins]
    if args.json:
        print(json.dumps(plugins, indent=2))
        return
    rows = [["device", "kind", "free", "plugin", "description"]]
    for plugin in plugins:
        source = plugin["distribution"]
        for device in plugin["devices"]:
            name = device["name"] + (" (auto)" if device["default"] else "")
            free = f"{device['free_bytes'] / 2**30:.1f} of {device['total_bytes'] / 2**30:.1f} GiB"
            rows.append([name, device["kind"], free, source, device["description"]])
        if plugin["reason"] is not None:
            problem = f"{plugin['reason']}. {plugin['remedy']}"
            rows.append([plugin["name"], "unusable", "", source, problem])
    print_columns(rows)


def _describe(catalog: Catalog, plugin: Plugin, default: str) -> dict[str, Any]:
    choices, reason, remedy = [], None, None
    try:
        choices = catalog.devices(plugin)
    except Unavailable as problem:
        reason, remedy = problem.reason, problem.remedy
    devices = [
        {
            "name": choice.name,
            "kind": choice.info.kind,
            "description": choice.info.description,
            "total_bytes": choice.info.memory.total,
            "free_bytes": choice.info.memory.free,
            "default": choice.name == default,
        }
        for choice in choices
    ]
    return {
        "name": plugin.name,
        "distribution": plugin.distribution,
        "devices": devices,
        "reason": reason,
        "remedy": remedy,
    }
