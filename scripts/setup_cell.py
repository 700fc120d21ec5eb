# @title Set-up: run this first. It installs the kit if need be, and imports `check` for the exercises.
SOURCE = ""  # A wheel, a zipped class bundle or a git address. If empty, a wheel or bundle that you upload.


def set_up():
    import subprocess
    import sys
    from importlib import import_module, invalidate_caches, util
    from pathlib import Path
    from zipfile import ZipFile, is_zipfile

    def find_kit():
        for file in [SOURCE] if SOURCE else [*Path().glob("rlvr_kit-*-any.whl"), *Path().glob("*.zip")]:
            if not (str(file).endswith(".zip") and is_zipfile(file)):
                return file
            with ZipFile(file) as bundle:
                if wheels := [name for name in bundle.namelist() if Path(name).match("rlvr_kit-*.whl")]:
                    return bundle.extract(wheels[0], "bundle")
        return None

    on_colab, missing = "google.colab" in sys.modules, not util.find_spec("rlvr_kit")
    if missing:
        if on_colab and not find_kit():
            print("Upload the kit's wheel (rlvr_kit-….whl), or a zipped class bundle.")
            import_module("google.colab.files").upload()
        if not (kit := find_kit()):
            raise RuntimeError("Put the kit's wheel or a zipped bundle beside this notebook, or set SOURCE.")
        pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--ignore-installed", kit]
        if (done := subprocess.run(pip, capture_output=True)).returncode:
            raise RuntimeError(f"pip could not install {kit}:\n{done.stderr.decode(errors='replace')}")
        invalidate_caches()
    if on_colab or missing:
        import_module("rlvr_kit.course").install_missing()


set_up()
from rlvr_kit.course import check  # noqa: E402, F401, RUF100
