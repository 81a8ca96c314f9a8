#include "tests/support/fault_proxy.h"

#include <string.h>

static struct fault_proxy *proxy_of(const struct transport *transport)
{
    return (struct fault_proxy *)transport->ops;
}

static bool proxy_install(struct transport *transport, struct error *err)
{
    if (proxy_of(transport)->fails_install)
        return error_set(err, ERR_FAILED, "injected at install");
    return proxy_of(transport)->inner->install(transport, err);
}

static void proxy_submit(struct channel *channel, unsigned rail, struct slice *const *slices,
                         size_t count)
{
    struct fault_proxy *proxy = proxy_of(channel->transport);
    bool hit = !(proxy->spared_rails & 1U << rail);

    if (hit && ++proxy->submits == proxy->fails_submit) {
        slice_fail(channel, rail, slices[0], "injected at submit");
    } else if (hit && proxy->delay_ms > 0 && !proxy->delayed[rail]) {
        proxy->delayed[rail] = slices[0];
        proxy->due_us[rail] = g_get_monotonic_time() + proxy->delay_ms * 1000L;
    } else if (!proxy->delayed[rail] && !(hit && proxy->swallows)) {
        proxy->inner->submit(channel, rail, slices, count);
    }
}

static void proxy_poll(struct channel *channel, unsigned rail)
{
    struct fault_proxy *proxy = proxy_of(channel->transport);
    struct slice **delayed = &proxy->delayed[rail];

    for (; *delayed && g_get_monotonic_time() >= proxy->due_us[rail]; *delayed = (*delayed)->next)
        proxy->inner->submit(channel, rail, delayed, 1);
    if (proxy->inner->poll)
        proxy->inner->poll(channel, rail);
    if (proxy->spared_rails & 1U << rail)
        return;
    for (struct slice *slice = channel->rails[rail].oldest; slice; slice = slice->next) {
        if (slice->status == SLICE_COMPLETED && proxy->spoils > 0) {
            proxy->spoils--;
            slice_fail(channel, rail, slice, "injected at completion");
        }
    }
}

static bool proxy_arm(struct channel *channel, unsigned rail)
{
    const struct fault_proxy *proxy = proxy_of(channel->transport);

    return !proxy->delayed[rail] && (!proxy->inner->arm || proxy->inner->arm(channel, rail));
}

static void proxy_reset(struct channel *channel, unsigned rail)
{
    proxy_of(channel->transport)->delayed[rail] = NULL;
    proxy_of(channel->transport)->inner->reset(channel, rail);
}

static void proxy_disconnect(struct channel *channel)
{
    struct fault_proxy *proxy = proxy_of(channel->transport);

    memset(proxy->delayed, 0, sizeof proxy->delayed);
    if (proxy->inner->disconnect)
        proxy->inner->disconnect(channel);
}

void fault_proxy_init(struct fault_proxy *proxy, const struct transport_ops *inner)
{
    *proxy = (struct fault_proxy){ .ops = *inner, .inner = inner };
    proxy->ops.install = proxy_install;
    proxy->ops.submit = proxy_submit;
    proxy->ops.poll = proxy_poll;
    proxy->ops.arm = proxy_arm;
    proxy->ops.reset = proxy_reset;
    proxy->ops.disconnect = proxy_disconnect;
}
