"""Users' text as SQL that means that text and nothing else."""


def identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
