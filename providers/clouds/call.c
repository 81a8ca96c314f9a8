/*
 * call.c - run an adapter's operation: its stages in order, and each request until it is answered.
 *
 * 1. A request that creates is sent again only after an answer that rules out its having acted.
 * 2. A call settles only when none of its requests is in flight, so no effect outlives it.
 * 3. Once a create has been accepted, no later failure of its call says that nothing was made.
 * 4. Throttling pauses the whole account, since the vendor counts by account.
 */
#include "providers/clouds/cloud.h"

#include "base/log.h"

#define FAULT_TRIES_MAX 5
#define FAULT_BUDGET_MS SECONDS(30)
#define THROTTLE_BUDGET_MS MINUTES(5)
#define LOGIN_MARGIN_MS MINUTES(5)
#define POLL_BUDGET_MS MINUTES(15)
#define PAGES_MAX 10000

struct run {
    struct cloud_call call; /* first, so that an adapter's pointer leads here */
    struct future *future;
    const cloud_stage *stage;
    unsigned pending;
    enum cloud_op op;
    bool created;
    struct error err; /* the first failure, unless a later one leaves a create in doubt */
};

struct exchange {
    struct run *run;
    struct cloud_request request;
    char *page;
    unsigned pages, faults, throttles;
    int64_t began_ms, polled_ms;
    bool has_slot;
    bool restarted;      /* its pages then share one budget, or it could go round for ever */
    struct timer *timer; /* while it is among the provider's waiting, */
    GList link;          /* by this */
};

static void exchange_schedule(struct exchange *exchange, int64_t delay_ms);

struct provider *provider_new(const struct cloud_ops *ops, const char *name, json_object *settings,
                              struct world *world, struct error *err)
{
    g_autoptr(json_object) none = json_object_new_object();
    struct provider_spec *spec = spec_from_json(ops->schema, settings ? settings : none, err);
    struct provider *provider;

    if (!spec) {
        error_prefix(err, "provider %s", name);
        return NULL;
    }
    provider = g_new(struct provider, 1);
    *provider =
        (struct provider){ .name = g_strdup(name), .ops = ops, .spec = spec, .world = world };
    return provider;
}

void provider_free(struct provider *provider)
{
    if (!provider)
        return;
    if (provider->session)
        provider->ops->session_free(provider->session);
    future_free(provider->login);
    spec_object_free(provider->spec);
    g_free(provider->name);
    g_free(provider);
}

static void output_done(struct cloud_output *out)
{
    g_ptr_array_unref(out->regions);
    g_ptr_array_unref(out->offers);
    g_ptr_array_unref(out->instances);
    g_ptr_array_unref(out->sides);
    g_free(out->account);
    g_free(out->credential);
    json_object_put(out->prepared);
}

static void output_free(void *out)
{
    output_done(out);
    g_free(out);
}

static void run_fail(struct run *run, const struct error *err)
{
    if (!run->err.kind || err->kind == ERR_OUTCOME_UNKNOWN)
        run->err = *err;
    if (run->created && error_may_pass(&run->err))
        run->err.kind = ERR_OUTCOME_UNKNOWN;
    else if (run->created && run->err.kind == ERR_UNAVAILABLE)
        run->err.kind = ERR_CAPACITY;
}

static void run_advance(struct run *run)
{
    while (!run->pending && !run->err.kind && run->stage && *run->stage) {
        struct error err = { 0 };

        if (!(*run->stage++)(&run->call, &err))
            run_fail(run, &err);
    }
    if (run->pending)
        return;
    if (run->err.kind) {
        output_done(&run->call.out);
        future_reject(run->future, &run->err);
    } else {
        future_resolve(run->future, g_memdup2(&run->call.out, sizeof run->call.out), output_free);
    }
    json_object_put(run->call.notes);
    g_free(run);
}

static void exchange_end(struct exchange *exchange, const struct error *err)
{
    struct run *run = exchange->run;

    if (err)
        run_fail(run, err);
    if (exchange->request.arg_free)
        exchange->request.arg_free(exchange->request.arg);
    g_free(exchange->page);
    g_free(exchange);
    run->pending--;
    run_advance(run);
}

static bool pattern_fits(const char *pattern, const char *text)
{
    g_autofree char *lower_pattern = g_ascii_strdown(pattern ? pattern : "", -1);
    g_autofree char *lower_text = g_ascii_strdown(text ? text : "", -1);

    return !pattern || (text && g_pattern_match_simple(lower_pattern, lower_text));
}

static enum error_kind kind_by_rules(const struct error_rule *rules, long status, const char *code,
                                     const char *message)
{
    for (const struct error_rule *rule = rules; rule && rule->kind; rule++)
        if ((!rule->status || rule->status == status) && pattern_fits(rule->code, code) &&
            pattern_fits(rule->message, message))
            return rule->kind;
    return ERR_NONE;
}

static enum error_kind kind_by_status(long status)
{
    if (status / 100 == 2)
        return ERR_FAILED;
    if (status == 402)
        return ERR_BALANCE;
    if (status == 429)
        return ERR_THROTTLED;
    if (status == 401 || status == 403)
        return ERR_CREDENTIALS;
    return status >= 500 || status == 408 ? ERR_TRANSIENT : ERR_INVALID;
}

bool cloud_refusal(const struct cloud_ops *ops, const struct error_rule *own, long status,
                   const char *code, const char *message, struct error *err)
{
    /* Whatever a gateway says, it does not know what was done behind it. */
    enum error_kind kind =
        status == 502 || status == 504 ? ERR_TRANSIENT : kind_by_rules(own, status, code, message);

    if (!kind)
        kind = kind_by_rules(ops->errors, status, code, message);
    if (!kind)
        kind = kind_by_status(status);
    if (code)
        return error_set(err, kind, "%s (%s)", message ? message : "refused", code);
    return error_set(err, kind, "the API answered HTTP %ld%s%s", status, message ? ": " : "",
                     message ? message : "");
}

static bool reply_check(const struct cloud_ops *ops, const struct http_response *response,
                        struct error *err)
{
    g_autofree char *code = NULL;
    g_autofree char *message = NULL;

    if (response->status / 100 == 2)
        return true;
    if (ops->read_error)
        ops->read_error(response, &code, &message);
    return cloud_refusal(ops, NULL, response->status, code, code ? message : NULL, err);
}

/* Returns false if the failure is final. */
static bool exchange_repeat(struct exchange *exchange, const struct error *err, int64_t asked_ms)
{
    struct provider *provider = exchange->run->call.provider;
    struct loop *loop = provider->world->loop;
    int64_t spent_ms = loop_now_ms(loop) - exchange->began_ms;
    bool lags = exchange->request.lagging && err->kind == ERR_GONE;
    int64_t delay_ms;

    if (!(lags || error_may_pass(err)) || exchange->request.once || exchange->run->err.kind)
        return false;
    if (err->kind == ERR_THROTTLED) {
        delay_ms = loop_backoff_ms(loop, ++exchange->throttles, 500, SECONDS(20));
        delay_ms = MAX(delay_ms, asked_ms);
        if (spent_ms + delay_ms > THROTTLE_BUDGET_MS)
            return false;
        provider->throttled_until_ms =
            MAX(provider->throttled_until_ms, loop_now_ms(loop) + delay_ms);
    } else {
        delay_ms = loop_backoff_ms(loop, ++exchange->faults, 200, SECONDS(5));
        delay_ms = MAX(delay_ms, asked_ms);
        if ((!lags && exchange->faults >= FAULT_TRIES_MAX) || spent_ms + delay_ms > FAULT_BUDGET_MS)
            return false;
    }
    log_debug("%s: %s; asking again in %" G_GINT64_FORMAT " ms", provider->name, err->text,
              delay_ms);
    exchange_schedule(exchange, delay_ms);
    return true;
}

static void exchange_next_page(struct exchange *exchange, char *page)
{
    bool endless = str_equal(page, exchange->page) || ++exchange->pages > PAGES_MAX;

    g_free(exchange->page);
    exchange->page = page;
    if (!exchange->restarted) {
        exchange->faults = exchange->throttles = 0;
        exchange->began_ms = loop_now_ms(exchange->run->call.provider->world->loop);
    }
    if (endless)
        exchange_end(exchange, &(struct error){ ERR_FAILED, "the API's pages never end" });
    else
        exchange_schedule(exchange, 0);
}

static void exchange_poll(struct exchange *exchange, int64_t delay_ms)
{
    exchange->faults = exchange->throttles = 0;
    exchange->began_ms = loop_now_ms(exchange->run->call.provider->world->loop);
    exchange->polled_ms += delay_ms;
    if (exchange->polled_ms > POLL_BUDGET_MS)
        exchange_end(exchange, &(struct error){ ERR_TRANSIENT, "the operation does not end" });
    else
        exchange_schedule(exchange, delay_ms);
}

static void exchange_answered(struct future *future, void *arg)
{
    struct exchange *exchange = arg;
    const struct cloud_request *request = &exchange->request;
    struct cloud_call *call = &exchange->run->call;
    struct cloud_reply reply = { .arg = request->arg };
    struct error failure = { 0 }, err = { 0 };

    if (future_error(future))
        failure = *future_error(future);
    else if (request->shell)
        reply.shell = future_value(future);
    else
        reply.http = future_value(future);

    if (!failure.kind &&
        (!reply.http || request->any_status ||
         reply_check(call->provider->ops, reply.http, &failure)) &&
        (!request->parse || request->parse(call, &reply, &failure))) {
        exchange->run->created |= request->creates && exchange->run->op == CLOUD_CREATE;
        if (reply.again_ms)
            exchange_poll(exchange, reply.again_ms);
        else if (reply.next_page)
            exchange_next_page(exchange, reply.next_page);
        else
            exchange_end(exchange, NULL);
        return;
    }
    g_free(reply.next_page);
    exchange->restarted |= reply.restart;
    if (reply.restart)
        g_clear_pointer(&exchange->page, g_free);
    if (request->creates && failure.kind == ERR_TRANSIENT)
        failure.kind = ERR_OUTCOME_UNKNOWN;
    if (exchange_repeat(exchange, &failure, reply.http ? reply.http->retry_after_ms : 0))
        return;
    reply = (struct cloud_reply){ .failure = &failure, .arg = request->arg };
    if (!(request->tolerate & TOLERATE(failure.kind)))
        exchange_end(exchange, &failure);
    else
        exchange_end(exchange, !request->parse || request->parse(call, &reply, &err) ? NULL : &err);
}

/* How long the account makes a request wait. Its slot is lost if a throttle comes meanwhile. */
static int64_t exchange_take_turn(struct exchange *exchange)
{
    struct provider *provider = exchange->run->call.provider;
    const struct cloud_ops *ops = provider->ops;
    int64_t now_ms = loop_now_ms(provider->world->loop);
    int64_t slot_ms = provider->paced_until_ms - ops->request_burst * ops->request_gap_ms;

    if (provider->throttled_until_ms > now_ms) {
        exchange->has_slot = false;
        return provider->throttled_until_ms - now_ms;
    }
    if (exchange->has_slot)
        return 0;
    exchange->has_slot = true;
    provider->paced_until_ms = MAX(provider->paced_until_ms, now_ms) + ops->request_gap_ms;
    return MAX(slot_ms - now_ms, 0);
}

static void exchange_send(void *arg)
{
    struct exchange *exchange = arg;
    struct cloud_call *call = &exchange->run->call;
    int64_t delay_ms = loop_closing(call->provider->world->loop) ? 0 : exchange_take_turn(exchange);
    AUTO(future) future = NULL;

    if (delay_ms) {
        exchange_schedule(exchange, delay_ms);
        return;
    }
    exchange->has_slot = false;
    future = exchange->request.send(call, exchange->request.arg, exchange->page);
    future_then(future, exchange_answered, exchange);
}

static bool exchange_is_withheld(const struct exchange *exchange)
{
    enum withheld withheld = exchange->run->call.provider->withheld;

    return withheld == WITHHELD_ALL || (withheld == WITHHELD_CREATES && exchange->request.creates);
}

static void exchange_wake(void *arg)
{
    struct exchange *exchange = arg;

    g_queue_unlink(&exchange->run->call.provider->waiting, &exchange->link);
    if (exchange_is_withheld(exchange))
        exchange_end(exchange, &ERROR_CLOSING);
    else
        exchange_send(exchange);
}

static void exchange_schedule(struct exchange *exchange, int64_t delay_ms)
{
    struct provider *provider = exchange->run->call.provider;

    if (!delay_ms) {
        loop_after(provider->world->loop, 0, exchange_send, exchange);
        return;
    }
    exchange->link.data = exchange;
    g_queue_push_tail_link(&provider->waiting, &exchange->link);
    exchange->timer =
        loop_after(provider->world->loop, exchange_is_withheld(exchange) ? 0 : delay_ms,
                   exchange_wake, exchange);
}

void provider_withhold(struct provider *provider, enum withheld withheld)
{
    provider->withheld = withheld;
    for (const GList *link = provider->waiting.head; link; link = link->next) {
        struct exchange *exchange = link->data;

        if (!exchange_is_withheld(exchange))
            continue;
        timer_cancel(&exchange->timer);
        exchange->timer = loop_after(provider->world->loop, 0, exchange_wake, exchange);
    }
}

/* How long a new create must wait for those before it. */
static int64_t provider_queue_create(struct provider *provider)
{
    int64_t now_ms = loop_now_ms(provider->world->loop);
    int64_t slot_ms = MAX(provider->creates_paced_until_ms, now_ms);

    provider->creates_paced_until_ms = slot_ms + provider->ops->create_gap_ms;
    return slot_ms - now_ms;
}

void cloud_send(struct cloud_call *call, const struct cloud_request *request)
{
    struct exchange *exchange = g_new0(struct exchange, 1);
    bool launches = request->creates && ((struct run *)call)->op == CLOUD_CREATE;
    int64_t delay_ms = launches ? provider_queue_create(call->provider) : 0;

    exchange->run = (struct run *)call;
    exchange->request = *request;
    exchange->began_ms = loop_now_ms(call->provider->world->loop) + delay_ms;
    exchange->run->pending++;
    exchange_schedule(exchange, delay_ms);
}

static void run_logged_in(struct future *login, void *arg)
{
    struct run *run = arg;

    if (future_error(login))
        run_fail(run, future_error(login));
    run_advance(run);
}

static bool login_is_spent(const struct provider *provider)
{
    if (!provider->login || !future_settled(provider->login))
        return !provider->login;
    return future_error(provider->login) ||
           (provider->login_expires_ms &&
            provider->login_expires_ms - LOGIN_MARGIN_MS < loop_now_ms(provider->world->loop));
}

struct future *provider_login(struct provider *provider, const struct cloud_input *input)
{
    if (login_is_spent(provider)) {
        future_free(provider->login);
        provider->login = cloud_start(provider, CLOUD_LOGIN, input);
    }
    return provider->login;
}

GPtrArray *provider_regions(const struct provider *provider, const struct candidate *candidate)
{
    GPtrArray *regions = g_ptr_array_new_with_free_func(g_free);

    if (provider->ops->features & CLOUD_ONE_LISTING)
        return regions;
    EACH(const char, region, candidate->regions)
        g_ptr_array_add(regions, g_strdup(region));
    if (!regions->len && provider->ops->default_regions)
        provider->ops->default_regions(provider, candidate, regions);
    return regions;
}

struct future *cloud_start(struct provider *provider, enum cloud_op op,
                           const struct cloud_input *input)
{
    struct future *future = future_new(provider->world->loop);
    struct run *run = g_new0(struct run, 1);

    run->future = future_ref(future);
    run->op = op;
    run->stage = provider->ops->stages[op];
    run->call = (struct cloud_call){
        .provider = provider,
        .in = *input,
        .out.regions = g_ptr_array_new_with_free_func(g_free),
        .out.offers = g_ptr_array_new_with_free_func(offer_free),
        .out.instances = g_ptr_array_new_with_free_func(instance_free),
        .out.sides = g_ptr_array_new_with_free_func(side_free),
        .notes = json_object_new_object(),
    };
    if (op == CLOUD_OFFERS && !input->region && input->candidate) {
        g_autoptr(GPtrArray) regions = provider_regions(provider, input->candidate);

        run->call.in.region = g_intern_string(array_at(regions, 0));
    }
    if (op == CLOUD_LOGIN || !run->stage) {
        run_advance(run);
        return future;
    }
    future_then(provider_login(provider, input), run_logged_in, run);
    return future;
}
