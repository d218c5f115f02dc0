from benchmarks.report.pages import main

main()
