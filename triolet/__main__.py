"""Lets ``python -m triolet`` stand for the ``triolet`` command."""

from triolet._cli import main

main(prog_name="triolet")
