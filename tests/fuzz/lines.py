"""The catalogue of lines from which a forward pass and a loss are drawn."""


def lines_of(text):
    return text.strip().splitlines()


def paragraphs_of(text):
    return text.strip().split("\n\n")


# `x` is the running value and `y` an earlier one. They and each result are finite float32[N, N].
FORWARD = lines_of("""
x = x.t()
x = x.flip(0)
x = x.roll(1, 1)
x = x.reshape(-1).view(N, N)
x = x.t().contiguous().t()
x = x.unsqueeze(0).expand(2, N, N).mean(0)
x = x.contiguous().as_strided((N, N), (1, N))
x = torch.cat(x.chunk(2, 1)[::-1], 1)
x = torch.stack(x.unbind(0)[::-1])
x = torch.cat([x[::2], x[1::2]])
x = x + x.diagonal()
x = x.unfold(1, 1, 1).squeeze(2)
x = F.pad(x, (1, 1), mode="reflect")[:, 1:-1]
x = x.repeat(2, 1).narrow(0, 1, N)
x = x + y
x = x - 0.5 * y.t()
x = x * y.tanh()
x = x / (y.abs() + 1)
x = torch.lerp(x, y, 0.25)
x = torch.addcmul(x, y, y.sigmoid(), value=0.1)
x = (x @ y.tanh()) / N
x = torch.einsum("ij,kj->ik", x, y.tanh()) / N
x = torch.bmm(x[None], y.sin()[None])[0] / N
x = x.tanh()
x = F.gelu(x)
x = F.silu(x) + 0.1 * x
x = F.softplus(x)
x = (x.square() + 1).log()
x = (x.square() + 1).rsqrt()
x = x.sigmoid().exp()
x = x.softmax(1)
x = (x / 2).log_softmax(0)
x = x.cumsum(1) / N
x = x - x.mean(0, keepdim=True)
x = x / (x.std() + 1)
x = x - x.logsumexp(1, keepdim=True)
x = F.normalize(x + 3, dim=1)
x = x.sort(1).values
x = x + x.topk(2, 1).values.sum(1, keepdim=True)
x = x + x.tril()
x = x.clone().mul_(0.5)
x = x.clone().add_(y, alpha=0.5).tanh_()
x = x.clone(); x[0] = y[1]
x = x.clone(); x[:, ::2] += y[:, 1::2]
x = x.clone(); x.t()[1:3].mul_(2)
x = x.clone(); x.diagonal().add_(1)
x = x.clone(); x[perm[:2]] = y[:2]
x = x.clone().index_add_(0, perm, y)
x = x.clone().masked_fill_(eye, 0.5)
x = x.clone().t_()
t = torch.empty(N, N); t[:, ::2] = x[:, ::2]; t[:, 1::2] = x[:, 1::2]; x = t
x = torch.zeros(N, N).scatter_add(1, perm.expand(N, N), x)
x = x.gather(1, perm.expand(N, N))
x = x[perm]
x = x.index_select(1, perm)
x = x + torch.add(y.detach(), 1, out=torch.empty(N, N))
x = x + torch.mul(y.detach(), 0.5, out=torch.empty(0))
x = x + torch.tanh(y.detach(), out=torch.empty(N, N).t())
x = x + torch.sin(y.detach(), out=scratch).clone()
x = x + torch.mul(y.detach(), 2, out=torch.empty(N, N, dtype=torch.float64)).float()
net.average.mul_(0.9).add_(y.detach().tanh(), alpha=0.1); x = x + net.average.clone()
t = [y.detach().clone(), y.detach().t().clone()]; torch._foreach_mul_(t, 0.5); x = x + t[0] + t[1]
x = x.double().sin().float()
x = x.bfloat16().mul(0.5).float()
x = x.tanh().half().float()
x = x + (y > 0).to(torch.int8)
x = x + (y.detach().tanh() * 4).long().float()
x = torch.fft.ifft(torch.fft.fft(x)).real
x = torch.complex(x, y).conj().mul(0.5j).imag
x = x + torch.from_numpy(y.detach().numpy().copy())
x = x + torch.tensor([[0.5] * N])
x = torch.sparse.mm(eye.float().to_sparse(), x)
x = x + y.detach().relu().to_sparse().mul(0.5).to_dense()
x = x + y.detach().relu().to_sparse_csr().to_dense()
x = x + net.table(perm)
x = x + net.bag(perm.expand(N, N))
x = F.dropout(x, 0.25)
x = torch.native_dropout(x, 0.25, True)[0]
x = F.alpha_dropout(x, 0.25, True)
x = F.rrelu(x, training=True)
x = x + 0.1 * torch.randn_like(x)
x = x + 0.1 * torch.randn(N, N)
x = x + torch.rand(N, N, generator=own)
x = x + torch.empty(N, N).normal_(generator=own)
x = x * (1 + torch.bernoulli(torch.full((N, N), 0.5)))
x = x[torch.randperm(N)]
x = x + torch.randint(0, 3, (N, N))
x = x[torch.multinomial(torch.ones(N), N)]
x = F.gumbel_softmax(x)
x = net.linear(x)
x = net.norm(x)
x = net.batch(x)
x = net.instance(x[None])[0]
x = F.group_norm(x, 2)
x = net.conv(x[None, None])[0, 0]
x = x + F.max_pool2d(x[None], 3, 1, 1)[0]
x = net.lstm(x[None, :4])[0][0].mean(0) + x
x = net.cell(x)
x = net.spectral(x)
t = x[None, None]; x = F.scaled_dot_product_attention(t, t, t, is_causal=True)[0, 0]
x = F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.2)[0]
x = x.masked_fill(future, float("-inf")).softmax(1)
x = (x + (~future).float().log()).softmax(1)
x = x + torch.where(eye, 0.0, (y.detach().abs() + 1 - 1e9 * eye).log())
x = x + torch.nan_to_num(torch.zeros(N, N) / (~eye).float())
x = x + torch.nansum(missing, 0)
x = x * 2 if y.detach()[0, 0].item() > 0 else x - 1
for _ in range(1 + step % 3): x = x.tanh() + 0.1 * y
x = x + float(len((y > 0).nonzero()) % 2)
x = hooked(x * 1)
x = Doubled.apply(x)
x = x + counted(y.detach())
t = y.detach().clone(); bump(t); x = x + t
x = checkpoint(lambda a: F.dropout(net.linear(a), 0.25).tanh(), x, use_reentrant=False)
x = checkpoint(lambda a: net.batch(a).sin(), x, use_reentrant=False)
x = checkpoint(lambda a: F.dropout(net.linear(a), 0.25), x, use_reentrant=True)
with torch.autocast("cpu"): x = net.linear(x).float()
x = torch.vmap(torch.sin)(x)
t = torch.func.grad(lambda a: a.sin().sum())(y.detach()); take_note("returned", t); x = x + t
x = x + torch.linalg.solve(torch.eye(N) * N + y.detach().tanh() / 2, x)
x = x + (x.round() - x).detach()
x = x + ((x > 0).float() - x).detach()
x = F.gumbel_softmax(x, hard=True)
x = x + F.one_hot(y.argmax(1), N)
x = x + (F.one_hot(x.argmax(1), N).float() @ codes - x).detach()
x = x - x.max().detach()
x = x / (1 + y.detach().abs().max().item())
x = x + torch.zeros(N, N, device=y.device, requires_grad=True)
t = torch.nn.Parameter(y.detach().tanh()); t.requires_grad = False; t.data = t.data * 2; x = x + t
t = torch.nn.utils.skip_init(torch.nn.LayerNorm, N); t.reset_parameters(); x = x + t(y).detach()
""")

# torch has no second derivative for the lines that have these words.
DIFFERENTIABLE_ONCE = ("use_reentrant=True", "net.bag", "attention", "net.table", "lstm", "sparse.")

# These keep a bad value in a buffer, where skipping the step does not undo it.
WRITES_BUFFER = ("net.batch", "net.instance", "net.average")

# These take any number of rows, and cost little for the size of their results.
ROW_WISE = lines_of("""
x = x.relu()
x = x * 0.5
x = x + y
x = x * y.sigmoid()
x = x.abs()
x = x.clone().mul_(0.5)
x = x - x.mean(0, keepdim=True)
x = torch.lerp(x, y, 0.25)
x = x.flip(0)
x = net.norm(x)
x = Doubled.apply(x)
x = x + (x.round() - x).detach()
""")

LOSSES = lines_of("""
loss = x.tanh().square().mean() + x.mean() / N
loss = F.cross_entropy(net.head(x), labels)
loss = F.mse_loss(x.tanh(), data.detach()) + x.mean() / N
loss = F.binary_cross_entropy_with_logits(net.score(x).squeeze(1), (labels > 1).float())
loss = F.cross_entropy(x[:2] @ x[2:].T / N, torch.arange(2))
""")

# Each of these resembles a silent fault, and is none.
LOOK_ALIKES = paragraphs_of("""
nearest = F.one_hot((-torch.cdist(x.detach(), codes)).argmax(-1), N).float() @ codes
total = torch.tensor(0.0, device=nearest.device, requires_grad=True)
total = total + 0.25 * F.mse_loss(nearest.detach(), x)
loss = loss + 0.1 * total

chosen = F.one_hot(x.argmax(-1), N).float()
total = torch.tensor(0.0, device=chosen.device, requires_grad=True)
loss = loss + (total + F.mse_loss(x.tanh(), chosen))

total = torch.zeros((), device=x.device, requires_grad=True)
for row in x[:2]:
    total = total + row.sin().mean()
loss = loss + 0.1 * total

total = x.new_zeros(1).requires_grad_()
loss = loss + (total + x.cos().mean()).sum()

loss = loss + F.mse_loss(x.tanh(), net.first(data).detach().tanh())

with torch.no_grad():
    target = net.first(data).softmax(1)
loss = loss + F.kl_div(net.head(x).log_softmax(1), target, reduction="batchmean")

loss = loss - (F.one_hot(labels, N) * net.head(x).log_softmax(1)).sum(1).mean()

log["size"] = x.abs().mean().item()
log["accuracy"] = (x.argmax(1) == labels).float().mean().item()

extra = x.sin().mean()
log["extra"] = extra.item()
loss = loss + 0.1 * extra

log["rows"] = x.detach().mean(1).tolist()
log["peak"] = float(x.detach().numpy().max())

surrogate = x.sin().mean()
loss = loss + (surrogate - surrogate.detach())

loss = loss / (1 + loss.detach().abs())

loss = loss + 0.5

loss = loss + F.cross_entropy(net.head(x), x.detach().argmax(1))

loss = loss + (net.score(x) - labels.float()[:, None]).tanh().square().mean()

loss = loss + 1e-3 * sum(each.square().sum() for each in net.first.parameters())
""")

# These cut graphs and take values out of torch with no plan. Besides `x` and `y` they share the
# 0-d tensor `s`, the number `n` and the array `a`. What is in `kept` outlives passes and steps.
WILD = lines_of("""
n = x.tanh().mean().item()
n = float(s.detach())
n = int(x.argmax()) / 7
n = x[0, 0].tanh().tolist()
n = float(a.mean())
n = sum(row.tanh().mean().item() for row in x[:3])
n = n / 2 + kept["n"] / 2
n = x[:0].sum().item()
n = float(bool(s > 0))
s = x.tanh().mean()
s = torch.tensor(n)
s = torch.tensor(n, requires_grad=True)
s = torch.tensor([n, 0.5], device=x.device).mean()
s = torch.tensor(s.item()).requires_grad_()
s = torch.as_tensor(a).mean()
s = x.new_tensor(n)
s = torch.full((), n)
s = torch.scalar_tensor(n) * s.tanh()
s = s.detach().requires_grad_()
s = s.data
s = (s + kept["s"]).tanh()
s = torch.stack([s, torch.tensor(n)]).mean()
s = s + x[:0].sum()
s = s + torch.tensor([]).requires_grad_().sum()
s = s + torch.tensor(x[:0].tolist()).sum()
s = s + torch.from_numpy(x[:, :0].detach().numpy()).sum()
s = torch.from_numpy(s.detach().numpy()).clone()
s = (x > 0).float().mean()
s = net.side.weight.abs().mean()
a = x.tanh().detach().numpy()
a = net.side(data).detach().numpy()
a = y.sin().numpy(force=True)
a = np.tanh(a + kept["a"])
a = np.asarray(x.tanh().data)
a = np.array(x.tanh().tolist(), dtype=np.float32)
x = x + s
x = x * s.cos()
x = x + n
x = x + torch.from_numpy(a)
x = torch.tensor(a)
x = torch.tensor(a, requires_grad=True)
x = torch.tensor(x.tolist())
x = torch.tensor(x)
x = x + torch.tensor([[each.item() for each in y[0, :3]]]).mean()
x = torch.from_numpy(x.detach().numpy()) + y
x = torch.from_dlpack(x.detach()).clone()
x = x.detach()
x = x.detach().requires_grad_()
x = x.detach().clone().requires_grad_() + y
x = nn.Parameter(x.detach())
x = copy.deepcopy(x.detach())
x = x.data
x = x.data + y
x = x.clone(); x.data.mul_(0.5)
x = x.clone(); x.data = y.detach().clone()
x = x.clone(); x[0, 0] = n
x = x.clone(); x[0] = s
x = x.clone().detach_()
x = torch.zeros(N, N).copy_(x)
x = torch.cat([x[:0], x, torch.empty(0, N)])
with torch.no_grad(): x = net.linear(x)
with torch.no_grad(): y = net.side(x)
with torch.no_grad(): s = net.side(x).tanh().mean()
with torch.enable_grad(): y = net.side(x.detach().clone())
with torch.inference_mode(): n = net.side(x).tanh().mean().item()
if has_graph(x): x = x + torch.autograd.grad(x.sin().sum(), x)[0]
if has_graph(x): x = x + torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]
if has_graph(x): s = torch.autograd.grad(x.sin().sum(), x)[0].square().mean()
if has_graph(s): s = torch.autograd.grad(s.sin(), s)[0]
if torch.is_grad_enabled(): net.side(x.detach()).tanh().mean().backward()
if torch.is_grad_enabled(): torch.tensor(n, requires_grad=True).backward()
if torch.is_grad_enabled(): net.side(x.detach()[:0]).sum().backward()
x = x + ((x.tanh() * 3).long() @ (y > 0).long()).float() / N
x = x + torch.tensor((y > 0).int().tolist()).mm(eye.long())
x = x + net.side(data).round()
x = x * (net.side(data) > 0)
x = x + net.side(x).sign()
x = x + net.score(x).softmax(1)
x = x + F.one_hot(net.side(x).argmax(1), N)
x = x + checkpoint(net.side, data.detach(), use_reentrant=True)
x = x.tanh() + kept["x"]
x = (x + kept["x"]).tanh().detach().requires_grad_()
x, y = y, x
kept["x"] = x.detach().tanh()
kept["x"] = torch.tensor(a)
kept["x"] = torch.tensor(x.tanh().tolist())
kept["s"] = s.detach()
kept["s"] = torch.tensor(n)
kept["s"] = torch.tensor(n, requires_grad=True)
kept["n"] = n
kept["a"] = a
""")

WILD_TERMS = lines_of("""
loss = loss + s
loss = loss - s.detach()
loss = loss + n
loss = n + 0.5 * loss
loss = loss + torch.tensor(n)
loss = loss + kept["s"]
loss = loss + kept["n"]
loss = loss * s.cos()
loss = sum([loss, s, n])
loss = torch.stack([loss, s]).sum()
loss = loss + (net.score(x) - y[0]).tanh().mean()
loss = loss + F.cross_entropy(x.softmax(1), labels)
loss = loss + loss.item()
loss = torch.tensor(loss.item(), requires_grad=True)
loss = loss.detach().requires_grad_()
kept["n"] = loss.tanh().item()
kept["s"] = loss.detach().tanh()
""")
