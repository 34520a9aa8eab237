"""What a person edits between a campaign's first run and its second.

`edit` is the file: under `$TWIN_LAB`, or in the app's folder. It holds a 1 at first, and then a 2.
With the trait `used`, the campaign goes on with `--changed-app keep`. With `splits`, it goes on
with `mix`, and the later runs must get another fingerprint. All other runs must equal the first.
"""

from twins.catalogue.habit import habit

_LAB = "Path(os.environ['TWIN_LAB'])"
_APP = "next(it for it in Path(__file__).resolve().parents if (it / 'tables').is_dir())"

# fmt: off
EDITS = [
    habit("own_library_edited", gives="used", edit="{lab}/own_{seed}.py", after=f"""
        import sys
        sys.path.append(str({_LAB}))
        summary['library'] = __import__(f'own_{{SEED}}').RATE"""),
    habit("own_module_edited", gives="used", edit="{package}/rates.py", after="""
        from . import rates
        summary['module'] = rates.RATE"""),
    habit("module_of_the_clients_edited", gives="used", edit="{package}/steps.py", client="""
        from . import steps
        metrics['rate'] = steps.RATE"""),
    habit("config_file_edited", gives="used", edit="{app}/settings.yaml",
          after=f"summary['settings'] = ({_APP} / 'settings.yaml').read_text()"),
    habit("unpacked_config_file_edited", gives="used", edit="{app}/settings.ini",
          after=f"summary['unpacked'] = ({_APP} / 'settings.ini').read_text()"),
    # Only for virtual nodes does Umbel know that no ClientApp uses the file.
    habit("unused_script_edited", 2, gives="shared_host", edit="{package}/plot.py"),
    habit("input_replaced", gives="splits input", edit="{lab}/input_{seed}.bin",
          after=f"summary['input'] = ({_LAB} / f'input_{{SEED}}.bin').read_text()"),
]
# fmt: on
