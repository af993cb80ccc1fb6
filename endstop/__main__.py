from endstop.cli import main

main()
