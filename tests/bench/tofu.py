"""OpenTofu in a scratch directory, with its AWS provider taken from the rig."""
from tests.bench.measure import measure
from tests.support.program import RIGS

PLUGINS = RIGS / "tofu" / "plugins"


class Tofu:
    def __init__(self, directory, configuration, env):
        self.directory = directory
        directory.mkdir()
        (directory / "main.tf").write_text(configuration)
        # An override spares it the checksum of its very large provider at every start.
        [provider] = PLUGINS.glob("*/hashicorp/aws/*/*/")
        (directory / "rc").write_text(
            f'provider_installation {{\n dev_overrides {{\n "hashicorp/aws" = "{provider}"\n }}\n}}\n')
        self.env = {**env, "TF_CLI_CONFIG_FILE": str(directory / "rc"), "CHECKPOINT_DISABLE": "1"}

    def run(self, *args):
        return measure([RIGS / "tofu/bin/tofu", *args, "-no-color", "-input=false"], self.directory,
                       self.env, helpers=True)
