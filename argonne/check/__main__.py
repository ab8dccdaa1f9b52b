from argonne.check.command import main
from argonne.cli import run

run(main)
