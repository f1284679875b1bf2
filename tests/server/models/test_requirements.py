"""Which installations count as the same packages, and so share a folder and a fork server."""

from v2serve.server.models.requirements import Installation


def test_installations_are_compared_by_their_files_and_not_by_what_the_wheel_records(tmp_path):
    def digest(name, files):
        installation = Installation(tmp_path / "requirements.txt", tmp_path / name)
        for path, text in files.items():
            (installation.packages / path).parent.mkdir(exist_ok=True)
            (installation.packages / path).write_text(text)
        return installation.digest()

    def factor(name, value):
        records = {"factor-1.dist-info/RECORD": "factor.py,,", "factor-1.dist-info/direct_url.json": name}
        return digest(name, {"factor.py": f"FACTOR = {value}", "__pycache__/factor.pyc": name, **records})

    assert factor("a", 7) == factor("b", 7) != factor("c", 9)
    assert digest("none", {}) == ""
