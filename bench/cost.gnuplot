# Reads the "point" lines that bench/run collects.
set terminal svg size 720,440 background "white" font "sans,13"
set output "cost.svg"
set logscale x 2
set logscale y 10
set xtics 8, 4
set format x "%.0f"
set format y "%g"
set xrange [6:90000]
set xlabel "ranks, 10 KB of state each"
set ylabel "milliseconds"
set key top left reverse Left
set grid
set style data linespoints
plot "< grep real points" using 3:4 title "save, real ranks on this machine" linewidth 2, \
    "" using 3:5 title "MPI\\_Gatherv and a write, the same ranks", \
    "< grep synthetic points" using 3:4 title "save, rank 0's own work" linewidth 2, \
    "" using 3:5 title "restore, rank 0's own work", \
    "" using 3:6 title "restore, another rank's own work"
