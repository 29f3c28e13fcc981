# Stopping on the stop signal. The public calls are in lib/stop.c.
lib_libbase_la_SOURCES += lib/base/plugin_variables.h lib/base/relay_protocol.c lib/base/relay_protocol.h \
	lib/base/stop_signals.c lib/base/stop_signals.h
lib_libcore_la_SOURCES += \
	lib/stop/handler.c lib/stop/handler.h \
	lib/stop/handover.c lib/stop/handover.h \
	lib/stop/relay_link.c lib/stop/relay_link.h \
	lib/stop/state.h
