# The plugin's logic that needs nothing of Slurm.
noinst_LTLIBRARIES += plugin/liblogic.la
plugin_liblogic_la_SOURCES = \
	plugin/config.c plugin/config.h plugin/job_dir.c plugin/job_dir.h plugin/pattern.c plugin/pattern.h \
	plugin/variables.h

if WITH_SLURM
plugin_LTLIBRARIES = plugin/rng_ckpt.la
plugin_rng_ckpt_la_SOURCES = \
	plugin/hooks.c plugin/implied.c plugin/stale_pmix.c plugin/mpi.c plugin/plugin.h plugin/step.c plugin/submit.c \
	plugin/task_exit.c plugin/task_init.c plugin/helper/environment.c plugin/helper/environment.h \
	plugin/relay/clients.c plugin/relay/clients.h plugin/relay/companion.c plugin/relay/companion.h \
	plugin/relay/bash.c plugin/relay/bash.h plugin/relay/hold.c plugin/relay/hold.h \
	plugin/relay/limit.c plugin/relay/limit.h \
	plugin/relay/proc.c plugin/relay/proc.h plugin/relay/relay.c plugin/relay/relay.h \
	plugin/relay/start.c plugin/relay/witness.c plugin/relay/witness.h
plugin_rng_ckpt_la_LIBADD = plugin/liblogic.la lib/libbase.la
# nodelete: a thread of stale_pmix.c outlives dlclose.
plugin_rng_ckpt_la_LDFLAGS = -module -avoid-version -Wl,-z,nodelete -Wl,--version-script=$(srcdir)/plugin/plugin.map

pkglibexec_PROGRAMS = plugin/helper/task-exit
plugin_helper_task_exit_SOURCES = \
	plugin/helper/after_tasks.c plugin/helper/arguments.h plugin/helper/helper.h plugin/helper/main.c \
	plugin/helper/marks.c plugin/helper/stop.c plugin/helper/successor.c
plugin_helper_task_exit_LDADD = plugin/liblogic.la lib/libcore.la
endif

EXTRA_DIST += plugin/plugin.map
