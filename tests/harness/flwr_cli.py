"""The stock `flwr` command of any release."""

import shutil

from harness.apps import SCRIPTED, run_config_flags
from harness.layout import ROOT

_CONNECTION = "under-test"
# The name and bytes of the FAB of each app in the repository, by release and app.
_BUILT = {}


class Flwr:
    """Each method returns the finished process, unless it says otherwise."""

    def __init__(self, sandbox, release, address, name="flwr"):
        self._sandbox = sandbox
        self._release = release
        self._name = name
        self._settings = f'address = "{address}"\ninsecure = true\n'
        self._has_config = release.minor >= 26
        if self._has_config:
            config = sandbox.flwr_home(name) / "config.toml"
            config.write_text(f"[superlink.{_CONNECTION}]\n{self._settings}")

    def run(self, app, *flags, **config):
        return self._call(*self._run_words(app, flags, config))

    def submit(self, app, **config):
        """Return the id of the new run."""
        answer = self.run(app, "--format", "json", **config).json()
        assert answer["success"], answer
        return str(answer["run-id"])

    def stream(self, app, **config):
        """Start `flwr run --stream` and return at once."""
        command = ["flwr", *self._run_words(app, ["--stream"], config)]
        env = {"PYTHONUNBUFFERED": "1"}
        return self._sandbox.start(self._name, command, release=self._release, env=env)

    def ls(self, *flags):
        return self._call("ls", *self._server(), *flags)

    def runs(self, *flags):
        """Return the entries of `flwr ls --format json` by run id."""
        answer = self.ls("--format", "json", *flags).json()
        assert answer["success"], answer
        return {str(run["run-id"]): run for run in answer["runs"]}

    def log(self, run, mode="--show"):
        return self._call("log", run, *self._server(), mode)

    def stop(self, run, *flags):
        return self._call("stop", run, *self._server(), *flags)

    def pull(self, run):
        words = [run] if self._has_config else ["--run-id", run]
        return self._call("pull", *words, *self._server())

    def ask(self, *words):
        """Any command that takes the server after its other arguments."""
        return self._call(*words, *self._server())

    def build(self, app):
        """Return the path of the app's FAB."""
        out = self._sandbox.dir(f"{self._name}-fabs/{app.name}")
        if not any(out.iterdir()):
            if built := _BUILT.get((self._release, app)):
                (out / built[0]).write_bytes(built[1])
            else:
                self._call("build", "--app", app, cwd=out).expect(0)
        (fab,) = out.glob("*.fab")
        if app.is_relative_to(ROOT / "tests"):
            _BUILT[self._release, app] = fab.name, fab.read_bytes()
        return fab

    def _call(self, *words, cwd=None):
        return self._sandbox.run(self._name, ["flwr", *words], release=self._release, cwd=cwd)

    def _run_words(self, app, flags, config):
        return ["run", self._project(app), _CONNECTION, *flags, *run_config_flags(config)]

    def _server(self):
        if self._has_config:
            return [_CONNECTION]
        return [self._project(SCRIPTED), _CONNECTION]

    def _project(self, app):
        if self._has_config:
            return app
        # Older releases read the server's address from the app's pyproject.toml.
        copy = self._sandbox.path / f"{self._name}-projects" / app.name
        if not copy.exists():
            shutil.copytree(app, copy)
            with (copy / "pyproject.toml").open("a") as project:
                project.write(f"\n[tool.flwr.federations.{_CONNECTION}]\n{self._settings}")
        return copy
