lib_libcore_la_SOURCES += \
	lib/run/claim.c \
	lib/run/fit.c lib/run/fit.h \
	lib/run/periodic.c lib/run/periodic.h \
	lib/run/run.c lib/run/run.h \
	lib/run/runs.c lib/run/runs.h \
	lib/run/saves.c \
	lib/run/traits.c lib/run/traits.h
