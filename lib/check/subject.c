#include "check/subject.h"

#include "base/text.h"
#include "manifest/digest.h"
#include "manifest/json.h"

#include <string.h>

#define LOAD_IT "load it from the checkpoint on every rank, and let no code change it afterwards"
#define HIDDEN                                                                                                         \
    "the inputs were equal, so there is hidden state, or a kernel that is not deterministic: set "                     \
    "torch.use_deterministic_algorithms(True), torch.backends.cudnn.benchmark = False and "                            \
    "CUBLAS_WORKSPACE_CONFIG=:4096:8, and give torch.compile dynamic=False. `rng-ckpt rehearse` tells which it is"

static const struct {
    const char *word;
    const char *sentence; /* NULL if the name is the subject */
    const char *remedy;
} subjects[SUBJECT_COUNT] = {
    [RNGCKPT_BATCH] = {"batch", "the batch differs",
                       "resume with the same data, and keep what decides its order in the dataset or sampler, or "
                       "register it"},
    [RNGCKPT_GENERATORS] = {"generators", "the generators differ",
                            "after a resume, draw what the first run drew after the save, and do not seed again"},
    [RNGCKPT_REGISTERED] = {"registered", NULL,
                            "after a resume, do what the first run did after the save, and do not seed again"},
    [RNGCKPT_WEIGHTS] = {"weights", "the weights differ", LOAD_IT},
    [RNGCKPT_BUFFERS] = {"buffers", "the buffers differ", LOAD_IT},
    [RNGCKPT_PARAMETER_ORDER] = {"parameter order", "the order of the optimizer's parameters differs",
                                 "give them to it in a fixed order, not that of a set"},
    [RNGCKPT_OPTIMIZER] = {"optimizer state", "the optimizer state differs", LOAD_IT},
    [RNGCKPT_RATES] = {"learning rate", "the learning rate differs", "save and load the optimizer and the scheduler"},
    [RNGCKPT_ATTRIBUTE] = {"attribute", NULL, "save it with the checkpoint, or make it the same at every start"},
    [RNGCKPT_DATA] = {"data", NULL,
                      "the inputs that are checked were equal, so either it depends on state that is not saved, or "
                      "its computation is not deterministic. `rng-ckpt rehearse` tells which it is"},
    [RNGCKPT_LOSS] = {"loss", "the loss differs", HIDDEN},
    [RNGCKPT_GRADIENTS] = {"gradients", "the gradients differ", HIDDEN},
    [RNGCKPT_NEW_WEIGHTS] = {"weights after the step", "the weights differ after the optimizer's step", HIDDEN},
    [RNGCKPT_BEGINNING] = {"inputs", "the batch or the generators differ",
                           "resume with the same data, and do not seed again"},
};

print_t print_of(const void *data, size_t size)
{
    print_t print;
    memcpy(print.bytes, digest_of(data ? data : "", data ? size : 0).bytes, sizeof print.bytes);
    return print;
}

const char *subject_word(uint32_t subject)
{
    return subjects[subject % SUBJECT_COUNT].word;
}

const char *subject_remedy(uint32_t subject)
{
    return subjects[subject % SUBJECT_COUNT].remedy;
}

bool subject_is_state(uint32_t subject)
{
    return subject >= RNGCKPT_WEIGHTS && subject <= RNGCKPT_ATTRIBUTE;
}

static bool precedes(const difference_t *one, const difference_t *other)
{
    if (one->step != other->step)
        return one->step < other->step;
    return one->subject != other->subject ? one->subject < other->subject : one->position < other->position;
}

void difference_keep_first(difference_t *first, const difference_t *other)
{
    if (other->found && (!first->found || precedes(other, first))) {
        *first = *other;
        first->name[sizeof first->name - 1] = '\0';
    }
}

static phrase_t with_name(const char *words, const char *name)
{
    phrase_t phrase;
    text_format(phrase.text, sizeof phrase.text, *name ? "%s (%s)" : "%s%s", words, name);
    return phrase;
}

phrase_t difference_phrase(const difference_t *difference)
{
    const char *sentence = subjects[difference->subject % SUBJECT_COUNT].sentence;
    phrase_t what;
    phrase_t phrase;
    if (sentence)
        what = with_name(sentence, difference->name);
    else
        text_format(what.text, sizeof what.text, "\"%s\" differs", difference->name);
    text_format(phrase.text, sizeof phrase.text, "step %lld, rank %u: %s", (long long)difference->step,
                difference->rank, what.text);
    return phrase;
}

json_t *difference_json(const difference_t *difference)
{
    bool named = !subjects[difference->subject % SUBJECT_COUNT].sentence;
    return json_pack("{sI sI so so}", "step", (json_int_t)difference->step, "rank", (json_int_t)difference->rank,
                     "what", jsonx_lossy(named ? difference->name : subject_word(difference->subject)), "name",
                     jsonx_lossy(difference->name));
}
