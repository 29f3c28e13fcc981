# The plugin's logic that needs nothing of Slurm.
noinst_LTLIBRARIES += plugin/liblogic.la
plugin_liblogic_la_SOURCES = plugin/config.c plugin/config.h plugin/pattern.c plugin/pattern.h plugin/variables.h

if WITH_SLURM
plugin_LTLIBRARIES = plugin/rng_ckpt.la
plugin_rng_ckpt_la_SOURCES = \
	plugin/hooks.c plugin/stale_pmix.c plugin/mpi.c plugin/plugin.h plugin/step.c plugin/submit.c \
	plugin/task_exit.c plugin/task_init.c
plugin_rng_ckpt_la_LIBADD = plugin/liblogic.la lib/libbase.la
plugin_rng_ckpt_la_LDFLAGS = -module -avoid-version -Wl,--version-script=$(srcdir)/plugin/plugin.map

pkglibexec_PROGRAMS = plugin/helper/task-exit
plugin_helper_task_exit_SOURCES = plugin/helper/arguments.h plugin/helper/main.c
plugin_helper_task_exit_LDADD = plugin/liblogic.la lib/libcore.la
endif

EXTRA_DIST += plugin/plugin.map
