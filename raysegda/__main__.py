from raysegda.cli import main

main()
