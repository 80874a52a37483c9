from jaxrt.cli import main

main()
