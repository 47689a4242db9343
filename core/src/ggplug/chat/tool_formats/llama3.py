"""Llama 3 writes a call as its template does, or with its type, or after a token for calls."""

from ggplug.chat.tool_formats.description import NAME, Opening

_TOKEN = "<|python_tag|>"
_TRIGGERS = ('{"name": "', '{"type": "function", "name": "')
_REST = f'{NAME}", "parameters": '

WRITTEN = _TRIGGERS[0] + _REST
OPENINGS = (
    *(Opening(trigger + _REST, trigger) for trigger in _TRIGGERS),
    *(Opening(_TOKEN + trigger + _REST, _TOKEN) for trigger in _TRIGGERS),
)
