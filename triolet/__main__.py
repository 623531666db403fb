from triolet._cli import main

main(prog_name="triolet")
