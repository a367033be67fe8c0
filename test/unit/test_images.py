from presk.io.images import images_in


def test_hidden_files_and_folders_hold_no_photographs(tmp_path):
    folder = tmp_path / ".photographs"
    for name in ("a.png", ".b.png", "cats/c.JPG", ".ipynb_checkpoints/a.png", "d.txt"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    assert images_in(str(folder)) == [folder / "a.png", folder / "cats/c.JPG"]
