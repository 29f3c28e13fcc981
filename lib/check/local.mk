lib_libcore_la_SOURCES += \
	lib/check.c lib/check.h \
	lib/check/digests.c lib/check/digests.h \
	lib/check/journal.c lib/check/journal.h \
	lib/check/progress.c lib/check/progress.h \
	lib/check/resume.c lib/check/resume.h \
	lib/check/state.h \
	lib/check/step.c lib/check/step.h \
	lib/check/step_file.c lib/check/step_file.h \
	lib/check/subject.c lib/check/subject.h \
	lib/check/verdict.c lib/check/verdict.h \
	lib/check/windows.c lib/check/windows.h
