"""What becomes of the flags of llama-server, llama-cli and llama-bench that a command lacks.

A flag is spelled with its values: `=` for each that it needs, and `?` for a switch that may have
one, such as on or 0. A `*` stands for any letters.
"""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

SWITCH = re.compile(r"(?:(?:[01]|on|off|auto|true|false)(?:,|$))+")


class Outcome(NamedTuple):
    kind: Literal["honoured", "idle", "refused"]
    """It is honoured, as by how ggplug always works; it cannot change an answer; or it could."""
    advice: str = ""
    unless: tuple[str, ...] = ()
    """The values with which a refused flag is idle, since they turn it off."""


def _refused(advice: str, *unless: str) -> Outcome:
    return Outcome("refused", advice, unless)


_TABLE = {
    Outcome("honoured"): """
        --jinja --metrics -kvo --kv-offload --op-offload --prefill-assistant
        --no-skip-chat-parsing --no-display-prompt --show-timings
        --no-slots -no-ag --no-agent --no-ui-mcp-proxy --no-webui-mcp-proxy
        --no-cors-credentials --no-models-autoload
    """,
    Outcome("idle"): """
        -fa? --flash-attn? --no-flash-attn -tb= --threads-batch= --threads-http=
        -C= --cpu-mask= -Cr= --cpu-range= --cpu-strict= --prio= --poll= --numa=
        -Cb= -Crb= --cpu-mask-batch= --cpu-range-batch= --cpu-strict-batch= --prio-batch=
        --poll-batch= -lzm= --lazy-mode= -dio? --direct-io?
        -ndio --no-direct-io --repack? -nr --no-repack --no-host? --check-tensors
        -sm= --split-mode= -nkvo? --no-kv-offload? -fit? --fit? -fitt= --fit-target= -fitc=
        --fit-ctx= --moe-cache-mib= --moe-cache-cpu-share= -bs --backend-sampling
        -np= --parallel= -cb --cont-batching -nocb --no-cont-batching
        -kvu --kv-unified -no-kvu --no-kv-unified --swa-full -dt= --defrag-thold=
        -ctxcp= --ctx-checkpoints= --swa-checkpoints= -cms= --checkpoint-min-step= -cpent=
        --checkpoint-every-n-tokens= -cram= --cache-ram= --cache-reuse= -sps=
        --slot-prompt-similarity= --cache-idle-slots --no-cache-idle-slots --no-context-shift
        --keep= --prompt-cache= --prompt-cache-all --prompt-cache-ro
        --sse-ping-interval= --warmup --no-warmup --delay= --progress --tags=
        -v --verbose --log-verbose -lv= --verbosity= --log-verbosity= --log-disable --log-file=
        --log-colors? --log-prefix --no-log-prefix --log-timestamps --no-log-timestamps --log-jsonl
        --no-log-jsonl --log-prompts-dir= --perf --no-perf --no-show-timings -ptc=
        --print-token-count= --verbose-prompt --display-prompt -co? --color? --simple-io -mli
        --multiline-input -e --escape --no-escape
        --mirostat-lr= --mirostat-ent= --dynatemp-exp= --adaptive-decay= --no-penalize-nl
        --mmproj-auto --mmproj-offload --no-mmproj-offload -mmdev= --mmproj-device=
        --image-min-tokens= --image-max-tokens= --mtmd-batch-max-tokens= --video-*= --tts-*=
        --tts-use-guide-tokens
        --embd-normalize= --lora-init-without-apply --no-mmproj --no-mmproj-auto
        --control-vector-layer-range==
        -gaw= --grp-attn-w= --models-max= --models-memory-margin= --sleep-idle-seconds=
        --ui --webui --no-ui --no-webui
        --spec-default -lcs= -lcd= --lookup-cache-*= --spec-ngram-*= --spec-replace==
        -cmoed --cpu-moe-draft --spec-draft-cpu-moe --spec-draft-backend-sampling
        --no-spec-draft-backend-sampling --spec-draft-*= --draft-*= --*-draft= -td= -tbd= -Cd=
        -Crd= -Cbd= -ctkd= -ctvd= -otd= -ncmoed= -cd=
    """,
    _refused("choose devices with -dev", "0"): "-mg= --main-gpu=",
    _refused("use -ot ffn=cpu", "0"): "-ncffn= --n-cpu-ffn=",
    _refused("install ggplug[ray], and use its devices"): "--rpc=",
    _refused("run `ggplug devices`"): "--list-devices",
    _refused("run `ggplug --version`"): "--version",
    _refused("use --help"): "--usage --completion-bash --license",
    _refused("run `ggplug models`"): "-cl --cache-list",
    _refused("download the file, and give it with -m"): "-mu= --model-url= -dr= --docker-repo=",
    _refused("give any one shard with -m"): "--ple= --shard=",
    _refused("name the model with -hf"): "--*-default --fim-*-spec",
    _refused("a model runs as its file says; convert it again with the settings that you want"): """
        --override-kv= --rope-scaling= --rope-scale= --rope-freq-base= --rope-freq-scale= --yarn-*=
    """,
    _refused("raise -c", "1"): "-gan= --grp-attn-n=",
    _refused("a reply ends when the context is full; raise -c"): "--context-shift",
    _refused("all replies share one context; use -c"): "--kv-unified-per-slot=",
    _refused("use --temp, --top-p and --min-p", "0", "0.0"): "--mirostat= --dynatemp-range=",
    _refused("use --min-p", "1", "1.0"): "--tfs=",
    _refused("use --min-p", "-1", "-1.0"): "--adaptive-target=",
    _refused("use --repeat-penalty"): "--penalize-nl",
    _refused("chats always use a Jinja template; give one with --chat-template-file"): """
        --no-jinja --in-prefix= --in-suffix= --in-prefix-bos
    """,
    _refused("use --reasoning-format none"): "--skip-chat-parsing",
    _refused("set the template's own variable with --chat-template-kwargs"): """
        --reasoning-preserve --no-reasoning-preserve
    """,
    _refused("set add_generation_prompt in the request"): "--no-prefill-assistant",
    _refused("a reply's text leaves control tokens out; ask for its ids"): "-sp --special",
    _refused("give /completion a prompt with the marks in that order"): "--spm-infill",
    _refused("use -f"): "-bf= --binary-file=",
    _refused("redirect stdout"): "-o= --output= --output-file= -oe= --output-err=",
    _refused("speculation is always verified; leave it out"): "--spec-synth-*=",
    _refused("use `ggplug embed` or `ggplug serve`", "0"): """
        -embd? --embedding? --embeddings? --rerank --reranking
    """,
    _refused("give images to `ggplug run`, or send them to `ggplug serve`"): """
        -mm= --mmproj= --image=
    """,
    _refused("download the file, and give it with --mmproj"): "-mmu= --mmproj-url=",
    _refused("the server opens no file and fetches no URL; send data: URLs"): """
        --media-path= --media-allow-private-urls
    """,
    _refused("ggplug has no sound and no video"): """
        --audio= --video= -hfv= -hfrv= --hf-repo-v= -hffv= --hf-file-v= -mv= --model-vocoder=
    """,
    _refused("merge it into the model first"): "--control-vector= --control-vector-scaled=",
    _refused("use `ggplug serve`"): "--models-dir= --models-autoload",
    _refused("all of a server's models take its flags; start another for others"): """
        --models-preset=
    """,
    _refused("the chat page keeps its settings in the browser, and no other files are served"): """
        --path= --ui-config= --webui-config= --ui-config-file= --webui-config-file=
    """,
    _refused("the server runs no tools; give them to your client"): """
        -ag --agent --tools= --tools-runtime= --allow-unauthenticated-tools --mcp-servers-*=
        --ui-mcp-proxy --webui-mcp-proxy --ui-mcp-proxy-allow-private-urls
    """,
    _refused("the server exposes no slots and no settings to change; see /metrics"): """
        --slots --slot-save-path= --props
    """,
    _refused("put a proxy before the server for that"): """
        --api-prefix= --reuse-port --connect --connect-code= --cors-methods= --cors-headers=
        --cors-credentials
    """,
    _refused("use any OpenAI client"): "--server-base=",
}


class Flag(NamedTuple):
    name: str
    values: int
    is_switch: bool
    outcome: Outcome


def _flags() -> Iterator[Flag]:
    for outcome, spellings in _TABLE.items():
        for spelling in spellings.split():
            yield Flag(spelling.rstrip("=?"), spelling.count("="), "?" in spelling, outcome)


def find(name: str) -> Flag | None:
    """A flag's own row comes before a pattern's."""
    flags = sorted(_flags(), key=lambda flag: "*" in flag.name)
    return next((flag for flag in flags if fnmatchcase(name, flag.name)), None)
