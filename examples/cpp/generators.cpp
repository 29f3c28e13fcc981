// An engine and distributions of <random>.
//
//   generators STEPS     runs until step STEPS, from the last save if there is one
#include <rngckpt.hpp>

#include <cstdlib>
#include <memory>

int main(int argc, char **argv)
{
    rngckpt_error_t err;
    const std::unique_ptr<rngckpt_t, void (*)(rngckpt_t *)> owner(rngckpt_open(nullptr, &err), rngckpt_close);
    rngckpt_t *ctx = owner.get();
    if (!ctx)
        return std::fprintf(stderr, "%s\n", err.text) != 0;
    const unsigned rank = rngckpt_info(ctx)->rank;
    std::mt19937_64 engine(1 + rank);
    std::normal_distribution<double> normal;
    std::discrete_distribution<int> choice{0.1, 0.7, 0.3};
    double sum = 0;
    std::int64_t step = 0;

    bool failed = rngckpt::add(ctx, "engine", engine, &err) || rngckpt::add(ctx, "normal", normal, &err) ||
                  rngckpt::add(ctx, "choice", choice, &err) || rngckpt_add_bytes(ctx, "sum", &sum, sizeof sum, &err) ||
                  rngckpt_latest(ctx, nullptr, 0, &step, &err) || rngckpt_restore(ctx, nullptr, step, &err);
    if (!failed || err.code == RNGCKPT_NONE) {
        for (const long steps = argc > 1 ? std::strtol(argv[1], nullptr, 10) : 100; step < steps; step++) {
            sum += normal(engine);
            sum += choice(engine);
            if (rngckpt::fingerprint(ctx, step, "sum", sum, &err))
                return std::fprintf(stderr, "%s\n", err.text) != 0;
        }
        failed = rngckpt_save(ctx, nullptr, step, &err);
    }
    if (failed)
        return std::fprintf(stderr, "%s\n", err.text) != 0;
    std::printf("%u result %a\n", rank, sum);
    return 0;
}
