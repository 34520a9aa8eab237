"""Where a state lives.

`access` is how the state's variables are written, and NAME is the state's name. `<declare>` is
the `global` or `nonlocal` statement that a function needs to assign to them.
"""

from twins.catalogue.habit import habit

_STEP = "figures['NAME'] = step_NAME(number, weights)"
_OWN_MODULE = """
<define>
<make>

def step_NAME(number, weights):
    <declare>
    <use>
    return float(value)
"""
_IN_A_DICT = """
<define>
def make_NAME():
    held = {}
    <make>
    return held

def step_NAME(number, weights, held%s):
    <use>
    return float(value)
"""

# fmt: off
HOLDERS = [
    habit("closure", 3, released=True, access="{}", scope="nonlocal", module="<define>",
          setup="<make>", declarations="<declare>",
          evaluate="<use>\nfigures['NAME'] = float(value)"),
    habit("local_of_main", needs="main", released=True, access="{}", module="<define>", setup="""
        <make>
        number, weights = 1, np.ones(4)
        <use>""", after="""
        number = ROUNDS + 1
        <use>
        summary['NAME'] = float(value)"""),
    habit("object_read_by_main", 2, needs="main", released=True, access="self.{}", module="""
        <define>
        class Keeper_NAME:
            def __init__(self):
                <make>

            def step(self, number, weights):
                <use>
                return float(value)""",
          setup="keeper_NAME = Keeper_NAME()\nhooks['NAME'] = keeper_NAME.step",
          after="summary['NAME'] = keeper_NAME.step(ROUNDS + 1, weights)"),
    habit("strategy_attribute", 3, released=True, gives="subclass", access="self.{}",
          module="<define>", strategy_setup="<make>",
          aggregate="<use>\nfigures['NAME'] = float(value)"),
    habit("local_of_the_loop", 3, needs="own_loop", access="{}", module="<define>",
          loop_setup="<make>", loop="<use>\nfigures['NAME'] = float(value)"),
    habit("module_global", 2, released=True, access="{}", scope="global", module=_OWN_MODULE,
          evaluate=_STEP),
    habit("class_attribute", released=True, access="Shared_NAME.{}", module="""
        <define>
        class Shared_NAME:
            @staticmethod
            def step(number, weights):
                <use>
                return float(value)

        <make>""", evaluate="figures['NAME'] = Shared_NAME.step(number, weights)"),
    habit("function_attribute", 0.5, access="step_NAME.{}", module="""
        <define>
        def step_NAME(number, weights):
            <use>
            return float(value)

        <make>""", evaluate=_STEP),
    habit("default_argument", released=True, access="held['{}']",
          module=_IN_A_DICT % "=make_NAME()", evaluate=_STEP),
    habit("partial", released=True, access="held['{}']", module=_IN_A_DICT % "",
          setup="hooks['NAME'] = functools.partial(step_NAME, held=make_NAME())"),
    habit("module_that_a_round_imports", access="{}", scope="global", late_module=_OWN_MODULE,
          evaluate=f"from .late import step_NAME\n{_STEP}"),
    habit("installed_library", access="{}", scope="global", library=_OWN_MODULE,
          module="from LIBRARY import step_NAME", evaluate=_STEP),
    habit("own_grid", needs="messages", gives="own_grid", access="self.{}", module="<define>",
          grid_setup="<make>", grid="<use>\nfigures['NAME'] = float(value)"),
]
# fmt: on
