import tomllib

from support.environments import REPOSITORY


def test_the_distributions_share_one_version_and_pin_each_other_to_it():
    root = tomllib.loads((REPOSITORY / "pyproject.toml").read_text("utf-8"))
    version, uv = root["project"]["version"], root["tool"]["uv"]
    members = [
        tomllib.loads(path.read_text("utf-8"))["project"]
        for pattern in uv["workspace"]["members"]
        for path in REPOSITORY.glob(f"{pattern}/pyproject.toml")
    ]
    assert {it["name"]: it["version"] for it in members} == dict.fromkeys(uv["sources"], version)
    siblings = {need for it in members for need in it["dependencies"] if need.startswith("ggplug")}
    assert siblings <= {f"{name}=={version}" for name in uv["sources"]}
