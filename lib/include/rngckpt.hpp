// The engines and distributions of <random> for librngckpt. Header only; C++11 or later.
#ifndef RNGCKPT_HPP
#define RNGCKPT_HPP

#include <rngckpt.h>

#include <cstdio>
#include <cstring>
#include <exception>
#include <locale>
#include <random>
#include <sstream>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <typeinfo>

namespace rngckpt
{
namespace detail
{

template <class T> std::string text_of(const T &object)
{
    std::ostringstream out;
    out.imbue(std::locale::classic());
    out << object;
    return out.str();
}

// An exception must not pass through the C library.
template <class Action> int guarded(rngckpt_error_t *err, Action action) noexcept
{
    try {
        action();
        return 0;
    } catch (const std::exception &cause) {
        (void)std::snprintf(err->text, sizeof err->text, "%s", cause.what());
    } catch (...) {
        (void)std::snprintf(err->text, sizeof err->text, "it threw an exception");
    }
    return 1;
}

template <class T> int get(void *arg, void *state, std::size_t *size, rngckpt_error_t *err)
{
    return guarded(err, [&] {
        const std::string text = text_of(*static_cast<const T *>(arg));
        if (text.size() <= *size)
            text.copy(static_cast<char *>(state), text.size());
        *size = text.size();
    });
}

// Reading can round a distribution's parameters, so an unchanged object is left alone and a changed one is checked.
template <class T> int set(void *arg, const void *state, std::size_t size, rngckpt_error_t *err)
{
    return guarded(err, [&] {
        T &object = *static_cast<T *>(arg);
        const std::string text(static_cast<const char *>(state), size);
        if (text_of(object) == text)
            return;
        T parsed = object;
        std::istringstream in(text);
        in.imbue(std::locale::classic());
        if (!(in >> parsed) || text_of(parsed) != text)
            throw std::runtime_error("its saved text does not read back to the same state");
        object = parsed;
    });
}

template <class T> auto reseed(T &engine, std::seed_seq &sequence, int) -> decltype(engine.seed(sequence))
{
    engine.seed(sequence);
}

template <class T> void reseed(T &, std::seed_seq &, long) // a distribution has no stream
{
}

template <class T> int seed(void *arg, const std::uint8_t *bytes, rngckpt_error_t *err)
{
    return guarded(err, [&] {
        std::seed_seq sequence(bytes, bytes + RNGCKPT_SEED_SIZE);
        reseed(*static_cast<T *>(arg), sequence, 0);
    });
}

// The text differs between standard libraries, so the kind names the library as well as the type.
template <class T> std::string kind_of()
{
#if defined(_LIBCPP_VERSION)
    const std::string library = "libc++.";
#elif defined(__GLIBCXX__)
    const std::string library = "libstdc++.";
#else
    const std::string library = "c++.";
#endif
    const std::string type = typeid(T).name();
    if (type.size() <= 200)
        return library + type;
    std::uint64_t hash = 14695981039346656037U;
    for (const char letter : type)
        hash = (hash ^ static_cast<unsigned char>(letter)) * 1099511628211U;
    return library + type.substr(0, 200) + "." + std::to_string(hash);
}

} // namespace detail

// Register an engine, a distribution, or any copyable object with exact << and >>. It is borrowed until rngckpt_close.
// Register distributions too: std::normal_distribution and others hold a value for their next call.
template <class T> int add(rngckpt_t *ctx, const char *name, T &object, rngckpt_error_t *err = nullptr)
{
    const std::string kind = detail::kind_of<T>();
    const rngckpt_generator_t generator = {sizeof generator, kind.c_str(), detail::get<T>, detail::set<T>,
                                           detail::seed<T>};
    return rngckpt_add_generator(ctx, name, &generator, &object, err);
}

// Fingerprint the elements of a vector, an array or a string. They must hold no pointer and no padding.
template <class T>
auto fingerprint(rngckpt_t *ctx, std::int64_t step, const char *name, const T &items, rngckpt_error_t *err = nullptr)
    -> decltype(items.data(), 0)
{
    return rngckpt_fingerprint(ctx, step, name, items.data(), items.size() * sizeof *items.data(), err);
}

// Fingerprint one number.
template <class T, class = typename std::enable_if<std::is_arithmetic<T>::value>::type>
int fingerprint(rngckpt_t *ctx, std::int64_t step, const char *name, T value, rngckpt_error_t *err = nullptr)
{
    // A long double has padding.
    const typename std::conditional<std::is_same<T, long double>::value, double, T>::type plain = value;
    return rngckpt_fingerprint(ctx, step, name, &plain, sizeof plain, err);
}

} // namespace rngckpt

#endif
