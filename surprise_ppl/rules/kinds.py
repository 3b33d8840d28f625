"""Finding a rule's class from the name under which it was saved."""

from surprise_ppl.rules.base import Rule


def rules_by_name(parent: type[Rule] = Rule) -> dict[str, type[Rule]]:
    """Every rule that has been defined so far, the user's own included."""
    found: dict[str, type[Rule]] = {}
    for child in parent.__subclasses__():
        found |= {child.__name__: child, **rules_by_name(child)}
    return found
